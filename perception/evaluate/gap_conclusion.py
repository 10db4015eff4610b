"""Says in words what a measured domain gap means."""

from perception.evaluate.results import Gap

_SIGNIFICANCE = 0.05
_FEW_IMAGES = 20  # With fewer on a side, the test misses all but a large gap.
_SMALL_RATIO = 1.5  # Of the Fréchet distance to its noise floor.
_LARGE_RATIO = 2.0
# The floor sinks as samples grow, so that any gap ends far above it. The unbiased MMD does not depend on their size.
_SMALL_MMD = 0.02
_LARGE_MMD = 0.1
_ENCODER_SUFFIXES = (".ckpt", ".onnx")


def conclude(gap: Gap) -> str:
    """Whether A and B differ, by how much against the noise floor, and what follows from that."""
    p_value = gap["mmd_p_value"]
    comparison = _against_floor(gap)
    fewest_images = min(gap["n_a"], gap["n_b"])
    caveat = ""
    if fewest_images < _FEW_IMAGES:
        caveat = f" With only {fewest_images} images on one side, this is weak evidence: give {_FEW_IMAGES} or more."

    if p_value >= _SIGNIFICANCE:
        return (
            f"No gap is detected: in these features, A and B cannot be told apart (p = {p_value:.2g}). "
            f"{comparison}{caveat}"
        )
    size = _size(gap)
    return (
        f"The gap is {size}: in these features, A and B differ by more than chance (MMD {gap['mmd']:.2g}, "
        f"p = {p_value:.2g}). {comparison}{caveat} {_advice(gap, size)}"
    )


def _against_floor(gap: Gap) -> str:
    floor = gap["floor"]
    if floor["frechet"] <= 0:
        return "B's images all have the same features, so there is no noise floor to compare with."
    ratio = gap["matched"]["frechet"] / floor["frechet"]
    return f"With {floor['n']} images each, A is {ratio:.1f} times as far from B as one half of B is from the other."


def _size(gap: Gap) -> str:
    distance = gap["matched"]["frechet"]
    floor = gap["floor"]["frechet"]
    if distance >= _LARGE_RATIO * floor and gap["mmd"] >= _LARGE_MMD:
        return "large"
    if distance < _SMALL_RATIO * floor and gap["mmd"] < _LARGE_MMD:
        return "small"
    return "small" if gap["mmd"] < _SMALL_MMD else "moderate"


def _advice(gap: Gap, size: str) -> str:
    if gap["features"].endswith(_ENCODER_SUFFIXES):
        return (
            "These are an encoder's own features, which also differ if the sets show the part in other places. "
            "Only labelled real images can show what the gap costs."
        )
    if size == "small":
        return "There is little for domain adaptation to remove, though a gap says nothing certain about accuracy."
    return (
        "Expect a network trained only on A to do worse on B, unless A is randomized widely enough to cover it. "
        "Adapt to B with `lightning fit`, then measure again with --features set to its best.ckpt."
    )
