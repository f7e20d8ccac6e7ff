"""The figures of Gowda, "Synthetic Sample Selection for Generalized Zero-Shot Learning" (2023)."""

from collections.abc import Mapping
from dataclasses import dataclass, field

IMAGES, VIDEOS = ("cub", "awa", "sun", "flo"), ("olympics", "hmdb51", "ucf101")
ABLATION = "ablation"

# The paper names no features. It reuses each generator's set-up, whose standard inputs are these.
INPUTS = {
    "cub": "ResNet-101 features; 312 attributes",
    "awa": "ResNet-101 features; 85 attributes",
    "sun": "ResNet-101 features; 102 attributes",
    "flo": "ResNet-101 features; 1024-wide sentence vectors",
    **dict.fromkeys(VIDEOS, "I3D features; word2vec vectors or attributes, not stated"),
}


@dataclass(frozen=True)
class PublishedTable:
    """One of the paper's tables, and the runs that reproduce it.

    Attributes:
      scores: the metric key of each of a data set's columns.
      headings: the paper's column headings.
      figures: by generator, the row without and with SPOT. "|" separates the data sets.
      has_std: whether each figure is followed by its standard deviation.
      protocol: the directory name of its runs. Tables with the same protocol share runs.
      changes: overrides of each data set's config.
    """

    title: str
    data: tuple[str, ...]
    scores: tuple[str, ...]
    headings: tuple[str, ...]
    figures: Mapping[str, tuple[str, str]]
    has_std: bool = False
    seeds: tuple[int, ...] = (0, 1, 2)
    protocol: str = "standard"
    changes: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def get_figures(
        self, data: str, generator: str, with_spot: bool
    ) -> list[tuple[float, float | None]]:
        """Each column's mean and standard deviation; empty where the paper has no figures."""
        if generator not in self.figures:
            return []
        cell = self.figures[generator][with_spot].split("|")[self.data.index(data)]
        numbers = [float(token) for token in cell.split() if token != "-"]
        if self.has_std:
            return list(zip(numbers[::2], numbers[1::2], strict=True))
        return [(number, None) for number in numbers]


TABLES = {
    "1": PublishedTable(
        "Table 1: zero-shot image classification",
        IMAGES,
        ("zsl",),
        ("ZSL",),
        {
            "wgan": ("57.3 | 68.2 | 60.8 | 67.2", "60.7 | 71.1 | 63.3 | 69.9"),
            "cycle_wgan": ("57.8 | 65.6 | 59.7 | 68.6", "61.1 | 69.7 | 62.5 | 70.9"),
            "f_vaegan": ("61.0 | 71.1 | 64.7 | 67.7", "62.8 | 72.7 | 66.0 | 69.2"),
            "cmc_gan": ("61.4 | 71.4 | 63.7 | 69.8", "62.9 | 73.1 | 65.1 | 71.9"),
        },
    ),
    "2": PublishedTable(
        "Table 2: generalised zero-shot image classification",
        IMAGES,
        ("unseen", "seen", "h"),
        ("S", "U", "H"),
        {
            "wgan": (
                "43.7 57.7 49.7 | 57.9 61.4 59.6 | 42.6 36.6 39.4 | 59.0 73.8 65.6",
                "44.1 60.9 51.1 | 58.6 64.9 61.6 | 42.8 39.1 40.9 | 59.3 75.9 66.6",
            ),
            "cycle_wgan": (
                "46.0 60.3 52.2 | 56.4 63.5 59.7 | 48.3 33.1 39.2 | 59.1 71.1 64.5",
                "46.5 62.9 53.5 | 56.9 66.1 61.1 | 48.1 36.2 41.3 | 59.4 74.4 66.1",
            ),
            "f_vaegan": (
                "48.4 60.1 53.6 | 57.6 70.6 63.5 | 45.1 38.0 41.3 | 56.8 74.9 64.6",
                "48.8 62.8 54.9 | 57.9 73.3 64.7 | 45.5 41.1 43.2 | 57.0 77.2 65.6",
            ),
            "cmc_gan": (
                "52.6 65.1 58.2 | 63.2 70.6 66.7 | 48.2 40.8 44.2 | 64.5 80.2 71.5",
                "53.1 66.7 59.1 | 63.3 73.8 68.1 | 48.9 44.1 46.4 | 64.6 82.8 72.6",
            ),
            "nerenet": (
                "51.0 56.5 53.6 | - - - | 45.7 38.1 41.6 | - - -",
                "51.3 58.4 54.6 | - - - | 45.9 40.4 43.0 | - - -",
            ),
            "free": (
                "55.7 59.9 57.7 | 62.9 69.4 66.0 | 47.4 37.2 41.7 | 67.4 84.5 75.0",
                "55.5 62.2 58.6 | 63.1 72.1 67.3 | 47.8 39.9 43.5 | 67.8 86.3 75.9",
            ),
            "daa": (
                "66.1 65.5 65.8 | 64.3 76.6 69.9 | 47.8 38.7 42.8 | - - -",
                "66.3 67.7 67.0 | 64.6 77.9 70.6 | 48.1 40.3 43.8 | - - -",
            ),
        },
        notes=(
            "Table 2 appears to swap S and U: its S column has what the generators' own papers "
            "report as U. It is shown as printed, so compare its S with raw U, and its U with "
            "raw S.",
        ),
    ),
    "3": PublishedTable(
        "Table 3: zero-shot action recognition",
        VIDEOS,
        ("zsl",),
        ("ZSL",),
        {
            "bidir_gan": ("53.2 10.5 | 21.3 3.2 | 24.7 3.7", "56.6 10.1 | 25.1 3.4 | 27.7 3.5"),
            "ggm": ("57.9 14.1 | 20.7 3.1 | 24.5 2.9", "62.4 12.4 | 25.1 2.8 | 27.4 2.5"),
            "od": ("65.9 8.1 | 30.2 2.7 | 38.3 3.0", "68.7 7.5 | 34.4 2.2 | 40.9 2.6"),
            "wgan": ("64.7 7.5 | 29.1 3.8 | 37.5 3.1", "68.1 7.1 | 33.8 2.4 | 40.6 2.4"),
            "ffg": ("- | 32.4 2.3 | 27.6 2.4", "- | 35.9 2.5 | 30.9 2.2"),
        },
        has_std=True,
        seeds=(0,),
    ),
    "4": PublishedTable(
        "Table 4: generalised zero-shot action recognition",
        VIDEOS,
        ("h",),
        ("H",),
        {
            "bidir_gan": ("44.2 11.2 | 7.5 2.4 | 22.7 2.5", "48.4 10.3 | 10.9 3.1 | 25.1 3.8"),
            "ggm": ("52.4 12.2 | 20.1 2.1 | 23.7 1.2", "55.3 11.9 | 23.4 2.3 | 27.1 3.1"),
            "wgan": ("59.9 5.3 | 32.7 3.4 | 44.4 3.0", "62.4 5.5 | 34.4 2.9 | 46.2 2.6"),
            "od": ("66.2 6.3 | 36.1 2.2 | 49.4 2.4", "69.1 6.5 | 38.2 2.5 | 51.8 2.5"),
            "ffg": ("- | 37.4 1.9 | 40.4 2.2", "- | 39.8 1.4 | 42.8 1.7"),
        },
        has_std=True,
        seeds=(0,),
    ),
    "5": PublishedTable(
        "Table 5: action recognition on the TruZe split",
        ("ucf101", "hmdb51"),
        ("zsl", "h"),
        ("ZSL", "H"),
        {
            "wgan": ("22.5 36.3 | 21.1 31.8", "25.3 39.1 | 23.8 33.3"),
            "od": ("22.9 42.4 | 21.7 35.5", "25.5 44.1 | 24.0 37.1"),
        },
        protocol="truze",
        changes={"data.splits": "ZSL.txt"},
    ),
    ABLATION: PublishedTable(
        "Figure 3: the selector's network, algorithm and clip, and our controls",
        ("cub",),
        (),
        (),
        {},
        protocol=ABLATION,
        notes=(
            "The paper's text gives no numbers for its Figure 3. It chooses the transformer, PPO "
            "and a clip of 0.15.",
        ),
    ),
}
