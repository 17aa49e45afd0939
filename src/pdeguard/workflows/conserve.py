"""The public `conserve`, for plain and labelled arrays."""

from pdeguard import conservation
from pdeguard.conservation import Law
from pdeguard.conservation.arrays import Array
from pdeguard.conservation.postponed import involves_jax
from pdeguard.labelled.deferred import is_lazy
from pdeguard.labelled.labels import labels_of
from pdeguard.labelled.update import conserve_labelled

__all__ = ["conserve"]


def conserve(prior: Array, *laws: Law) -> Array:
    """Corrects a prediction so that it meets all the laws together.

    Args:
        prior: A `Gaussian` or a `Mixture`, which gives a `Posterior`; or an array, which gives an array of
            the same kind. An array is shifted evenly or, above a lower bound, in proportion to its height
            above that bound. A DataArray keeps its labels, and its NaN cells are left out and stay NaN.
            One that is backed by Dask stays lazy, and any error about its values comes when it is computed.
        laws: Any number, of any kinds. The DataArrays in a law meet a labelled field by the names of their
            dimensions.

    Raises:
        InputError: If the laws cannot be met, or the input cannot be used.
    """
    first = prior.components[0] if isinstance(prior, conservation.Mixture) else prior
    like = getattr(first, "like", first)
    if involves_jax(like, prior, *laws):
        from pdeguard.workflows.conserve_jax import conserve_jax

        return conserve_jax(prior, laws)
    if labels_of(like) is not None:
        return conserve_labelled(prior, like, laws)
    if is_lazy(like):
        import xarray

        return conserve(xarray.DataArray(prior), *laws).data
    return conservation.conserve(prior, *laws)
