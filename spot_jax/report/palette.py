"""The colours of arms and series, which stay apart under the common kinds of colour blindness."""

_BLUE, _ORANGE, _GREEN = ("#0b66c3", "#5aabff"), ("#dd7a00", "#f5a83c"), ("#009e73", "#35c79c")
_GREY, _PINK, _BROWN = ("#6b7380", "#98a1af"), ("#cc5fa0", "#ea93c4"), ("#8c510a", "#c49a6c")

# On a light and on a dark background. Any other name has the text's colour.
COLOURS = {
    **dict.fromkeys(("spot", "test", "class-0"), _BLUE),
    **dict.fromkeys(("random", "validation", "class-1"), _ORANGE),
    **dict.fromkeys(("herding", "class-2"), _GREEN),
    **dict.fromkeys(("all", "class-3"), _GREY),
    **dict.fromkeys(("rule", "class-4"), _PINK),
    **dict.fromkeys(("nearest", "class-5"), _BROWN),
    "trained": ("#3fb0e8", "#b4e4ff"),
    "k_center": ("#8a5cc7", "#b79cf0"),
    "covariance_matching": ("#8f9900", "#bcc24f"),
    "knn_shapley": ("#e05a54", "#fa9a8a"),
    "influence": ("#00606b", "#8fd6da"),
}
