"""Tells a group's misspelt settings from the keys that users and schedulers keep there."""

import difflib
from collections.abc import Collection

_SYNONYMS = {"learning_rate": "lr", "temp": "temperature", "wd": "weight_decay"}
# Settings of other samplers and optimizers. Not alpha, rho, rule or batch_size, which are just as
# often a user's own.
_FOREIGN = {
    *("betas", "eps", "amsgrad", "centered", "warmup", "target_acceptance", "mass", "fisher"),
    *("num_leapfrog", "jitter", "persistence", "max_depth", "tolerance", "proposal"),
    *("energy_variance", "decoherence"),
}
_INTERNAL = {"origin", "algorithm", "differentiable"}
_LIKENESS = 0.8


def advice(key: object, settings: Collection[str]) -> str | None:
    """What to do about a key that looks like a setting, but is none of ``settings``."""
    known = {*settings, "gibbs", "prior_mean"}
    if not isinstance(key, str) or key in settings or key == "gibbs":
        return None
    if key == "prior_mean":
        return "Give it to the constructor, or to add_param_group."
    if key in _FOREIGN:
        return "A group of this sampler has no such setting: remove it."
    word = key.lower().strip("_ ")
    word = _SYNONYMS.get(word, word)
    # A setting with a word added, as in initial_lr or weight_decay_scale, is meant to differ.
    if any(f"_{name}_" in f"_{word}_" and name != word for name in known):
        return None
    alike = sorted(name for name in known - _INTERNAL if len(name) > 5 or name[0] == word[:1])
    nearest = difflib.get_close_matches(word, alike, 1, _LIKENESS)
    return f"Did you mean {nearest[0]!r}? If the key is your own, rename it." if nearest else None
