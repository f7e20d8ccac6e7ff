"""Names the images' domain in the default class template, as in "a type of flower"."""

from dataclasses import replace

import numpy as np

from spot_jax.core.progress import log
from spot_jax.data.table import Table, find_class_indices
from spot_jax.extract.base import Encoder
from spot_jax.extract.class_texts import PHOTO_TEMPLATE, ClassTexts

_DOMAINS = (
    *("bird", "dog", "cat", "fish", "insect", "reptile", "animal"),
    *("flower", "tree", "plant", "mushroom", "fruit", "food"),
    *("car", "aircraft", "boat", "vehicle", "building", "place"),
    *("clothing", "furniture", "tool", "texture", "sport"),
)
_MAX_ROWS = 4096


def add_domain(encoder: Encoder, texts: ClassTexts, classes: Table, images: Table) -> Table:
    """`classes` under a template with the domain, if that clearly classifies `images` better.

    Args:
      encoder: the text tower of the model that encoded the labelled training `images`.
      classes: the vectors of `texts` under `PHOTO_TEMPLATE`.
    """
    sample = slice(None, None, len(images.x) // _MAX_ROWS + 1)
    x, y = images.x[sample], find_class_indices(images, classes)[sample]
    scores = x @ encoder.encode_contents(map(PHOTO_TEMPLATE.format, _DOMAINS)).T
    domain = _DOMAINS[np.bincount(scores.argmax(axis=1)).argmax()]
    templates = {texts.template_key: f"a photo of a {{}}, a type of {domain}."}
    vectors = encoder.encode_contents(text.content for text in texts.apply_template(templates))
    is_correct, was_correct = ((x @ z.T).argmax(axis=1) == y for z in (vectors, classes.x))
    changes = is_correct.astype(int) - was_correct
    if changes.sum() <= np.sqrt(np.count_nonzero(changes)):  # One standard error.
        return classes
    log.info("classes: the template is %r", templates[texts.template_key])
    return replace(classes, x=vectors, encoder=encoder.record | templates)
