"""Defines the array that a borrower gets."""

import weakref
from collections.abc import Sequence
from typing import Any, Self

import warp as wp

from graphcap._context.pool import BlockLoan, BlockPool
from graphcap._ir.causes import Code
from graphcap._ir.listener import needs_host
from graphcap._warp.runtime import runtime


class Temporary(wp.array):  # type: ignore[misc]
    """A ``wp.array`` whose memory goes back to its store on ``release()``, at the end of ``with``, or on collection.

    Get one from ``TemporaryStore.borrow`` or ``borrow_temporary``. One that came from no store is an ordinary array,
    freed on collection, on which ``release`` and ``detach`` do nothing.

    Examples:
        >>> from graphcap.scratch import TemporaryStore
        >>> store = TemporaryStore()
        >>> x = store.borrow(16, float)
        >>> store.bytes_lent
        64
        >>> x.release()
        >>> store.bytes_lent
        0
    """

    _loan: BlockLoan | None = None
    _is_detached = False
    # Apart from ``grad``, which the user may replace with an array that is not ours to release.
    _lent_grad: "Temporary | None" = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        """Give the array and its gradient back; neither may be used afterwards. A second call does nothing.

        Views keep the memory until they are gone, and an open ``wp.Tape`` until the array is collected.
        """
        if self._loan is None or self._is_detached or runtime().tape is not None:
            return
        needs_host(Code.RELEASES_BUFFER)
        self._loan = None
        if self._lent_grad is not None:
            self._lent_grad.release()

    def detach(self) -> Self:
        """Take the array out of its store for good, and return it. It is then freed on collection.

        Raises:
            RuntimeError: The array was already released.
        """
        if self._loan is not None:
            self._is_detached = True
            self._loan.make_permanent()
            if self._lent_grad is not None and self._lent_grad._loan is not None:
                self._lent_grad.detach()
        elif self.ptr and self.deleter is None:
            raise RuntimeError("cannot detach a temporary that was released; call detach() before release()")
        return self

    def __getitem__(self, key: object) -> Any:
        view = super().__getitem__(key)
        self._share_loan(view.data if isinstance(view, wp.indexedarray) else view)
        return view

    def flatten(self) -> wp.array:
        return self._share_loan(super().flatten())

    def reshape(self, shape: int | Sequence[int]) -> wp.array:
        return self._share_loan(super().reshape(shape))

    def view(self, dtype: type) -> wp.array:
        return self._share_loan(super().view(dtype))

    def transpose(self, axes: Sequence[int] | None = None) -> wp.array:
        return self._share_loan(super().transpose(axes))

    def numpy(self, **options: object) -> Any:
        values = super().numpy(**options)
        if self._loan is not None and self.device.is_cpu:
            # On the CPU this is a view, and an ndarray takes no attributes.
            weakref.finalize(values, _drop, self._loan)
        return values

    def _share_loan(self, view: wp.array) -> wp.array:
        if self._loan is not None and view is not self:
            view._graphcap_loan = self._loan
            if self._lent_grad is not None and view.grad is not None:
                self._lent_grad._share_loan(view.grad)
        return view


def _drop(loan: BlockLoan) -> None:
    """Do nothing. A finalizer holds the loan as this function's argument, and so keeps it alive."""


def borrow_from(
    pool: BlockPool, nbytes: int, shape: tuple[int, ...], dtype: Any, grad: Temporary | None = None
) -> Temporary:
    loan = pool.lend(nbytes)
    block = loan.block
    last_shape, last_dtype, attributes = block.layout
    if grad is None and dtype is last_dtype and shape == last_shape:
        # Warp's constructor would cost as much as all the rest of a loan.
        array: Temporary = object.__new__(Temporary)
        array.__dict__ = attributes.copy()
    else:
        memory = block.memory
        array = Temporary(
            ptr=block.ptr,
            capacity=block.nbytes,
            shape=shape,
            dtype=dtype,
            device=memory.device,
            pinned=memory.pinned,
            grad=grad,
        )
        if grad is None:
            block.layout = (shape, dtype, vars(array).copy())
    array._loan = loan
    array._lent_grad = grad
    return array
