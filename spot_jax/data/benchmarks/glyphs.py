"""Data sets of images that are rendered at run time: the demo's symbols, and accented letters."""

import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from spot_jax.data.dataset import Corpus, Split
from spot_jax.data.side import SideInformation

_FONTS = tuple(
    f"DejaVu{family}{style}.ttf"
    for family, slant in (("Sans", "Oblique"), ("SansMono", "Oblique"), ("Serif", "Italic"))
    for style in ("", "-Bold", f"-{slant}", f"-Bold{slant}")
)
_LATIN_BLOCKS = range(0xC0, 0x180)
_CANVAS_SIZE, _LETTER_SIZE = 64, 24
_DRAWINGS_PER_FONT = 4
# Arrows and geometric shapes.
_SYMBOL_BLOCKS = ((0x2190, 0x2200), (0x25A0, 0x2600), (0x27F0, 0x2800), (0x2B00, 0x2B60))
_SYMBOL_SIZE, _MIN_WORD_COUNT, _DRAWINGS_PER_SYMBOL = 16, 4, 32
_UNLABELLED_COUNT_RANGE, _DRAWINGS_PER_DISTRACTOR = (10, 25), 4


def _list_accented_letters() -> dict[str, str]:
    """Maps Latin letters to their base letter and accent, if other letters share that base."""
    decompositions = {chr(code): unicodedata.normalize("NFD", chr(code)) for code in _LATIN_BLOCKS}
    pairs = {letter: pair for letter, pair in decompositions.items() if len(pair) == 2}
    counts = Counter("".join(pairs.values()))
    return {letter: pair for letter, pair in pairs.items() if counts[pair[0]] > 2}


def render_glyphs() -> Split:
    """Renders each letter in 12 fonts at varying size, position and angle, from a fixed seed."""
    rng = np.random.default_rng(0)
    letters = _list_accented_letters()
    symbols = sorted(set("".join(letters.values())))
    class_vectors = np.array([[symbol in pair for symbol in symbols] for pair in letters.values()])

    paths = _get_font_paths()
    fonts = [
        ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
        for path in paths
        for size in rng.integers(42, 50, _DRAWINGS_PER_FONT).tolist()
    ]
    features = np.stack([_draw_letter(letter, font, rng) for letter in letters for font in fonts])
    labels = np.repeat(np.arange(len(letters)), len(fonts))

    corpus = Corpus(features, labels, class_vectors, list(letters), ()).with_files(*paths)
    return _split_corpus(corpus, rng)


def _select_symbols(symbols: list[str]) -> dict[str, frozenset[str]]:
    """Keeps the symbols whose Unicode name is a unique set of words, each in several names."""
    names = {symbol: unicodedata.name(symbol).replace("-", " ").split() for symbol in symbols}
    words = {symbol: frozenset(name) - {"WITH", "AND", "TO"} for symbol, name in names.items()}
    word_counts = Counter(word for word_set in words.values() for word in word_set)
    set_counts = Counter(words.values())
    kept = {
        symbol: word_set
        for symbol, word_set in words.items()
        if set_counts[word_set] == 1
        and min(word_counts[word] for word in word_set) >= _MIN_WORD_COUNT
    }
    return kept if kept == words else _select_symbols(list(kept))


def render_symbols() -> Split:
    """Renders symbols whose class vectors encode the words of their names, from a fixed seed.

    The unlabelled rows are further drawings: 10 to 24 per class, and a few of each distractor, a
    symbol that is not a class.
    """
    from matplotlib.ft2font import FT2Font

    rng, paths = np.random.default_rng(0), _get_font_paths()[:4]
    supported = set.intersection(*(set(FT2Font(str(path)).get_charmap()) for path in paths))
    all_symbols = [
        chr(code) for block in _SYMBOL_BLOCKS for code in range(*block) if code in supported
    ]
    symbols = _select_symbols(all_symbols)
    words = sorted(frozenset.union(*symbols.values()))
    class_vectors = np.array(
        [[word in word_set for word in words] for word_set in symbols.values()]
    )
    fonts = [
        ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
        for path in paths
        for size in range(50, 54)
    ]

    def draw_symbols(characters: np.ndarray) -> np.ndarray:
        return np.stack(
            [_draw_symbol(str(x), fonts[rng.integers(len(fonts))], rng) for x in characters]
        )

    labels = np.repeat(np.arange(len(symbols)), _DRAWINGS_PER_SYMBOL)
    names = [f"{symbol} {unicodedata.name(symbol).lower()}" for symbol in symbols]
    corpus = Corpus(draw_symbols(np.array(list(symbols))[labels]), labels, class_vectors, names, ())
    counts = rng.integers(*_UNLABELLED_COUNT_RANGE, size=len(all_symbols))
    counts[~np.isin(all_symbols, list(symbols))] = _DRAWINGS_PER_DISTRACTOR
    unlabelled = draw_symbols(rng.permutation(np.repeat(all_symbols, counts)))
    return _split_corpus(replace(corpus, side=SideInformation(unlabelled)).with_files(*paths), rng)


RENDERERS = {"glyphs": render_glyphs, "symbols": render_symbols}


def _get_font_paths() -> list[Path]:
    import matplotlib  # Slow to import, and other data sets do not need it.

    return [Path(matplotlib.get_data_path(), "fonts", "ttf", name) for name in _FONTS]


def _split_corpus(corpus: Corpus, rng: np.random.Generator) -> Split:
    is_unseen = np.isin(corpus.labels, _choose_unseen_classes(corpus.class_vectors, rng))
    is_test = is_unseen | (rng.random(len(is_unseen)) < 0.2)
    return Split(corpus, np.flatnonzero(~is_test), np.flatnonzero(is_test))


def _draw_letter(letter: str, font: ImageFont.FreeTypeFont, rng: np.random.Generator) -> np.ndarray:
    dx, dy = rng.uniform(-1.5, 1.5, 2)
    origin = (_CANVAS_SIZE / 2 + dx, 0.78 * _CANVAS_SIZE + dy)
    return _rasterize_text(letter, font, origin, rng.uniform(-4, 4), _LETTER_SIZE)


def _draw_symbol(symbol: str, font: ImageFont.FreeTypeFont, rng: np.random.Generator) -> np.ndarray:
    centre = np.reshape(font.getbbox(symbol, anchor="ms"), (2, 2)).mean(axis=0)
    origin = _CANVAS_SIZE / 2 - centre + rng.uniform(-1, 1, 2)
    return _rasterize_text(symbol, font, tuple(origin), rng.uniform(-6, 6), _SYMBOL_SIZE)


def _rasterize_text(
    text: str, font: ImageFont.FreeTypeFont, origin: tuple[float, float], angle: float, size: int
) -> np.ndarray:
    image = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE))
    ImageDraw.Draw(image).text(origin, text, fill=255, font=font, anchor="ms")
    rotated = image.rotate(angle, Image.Resampling.BILINEAR)
    resized = rotated.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).ravel() / 255


def _choose_unseen_classes(class_vectors: np.ndarray, rng: np.random.Generator) -> list[int]:
    """Chooses a fifth of the classes, such that at least two seen ones keep each attribute."""
    seen_counts = class_vectors.sum(axis=0)
    unseen: list[int] = []
    for index in rng.permutation(len(class_vectors)).tolist():
        if len(unseen) < len(class_vectors) // 5 and (seen_counts[class_vectors[index]] > 2).all():
            unseen.append(index)
            seen_counts -= class_vectors[index]
    return unseen
