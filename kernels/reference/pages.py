"""Copies of whole pages."""

from torch import Tensor


def gather_pages(pool: Tensor, ids: Tensor) -> Tensor:
    """Returns a copy of these rows of a pool [pages, page_words]."""
    return pool.index_select(0, ids)


def scatter_pages(pool: Tensor, ids: Tensor, pages: Tensor) -> None:
    """Writes pages to these rows of a pool."""
    pool.index_copy_(0, ids, pages)
