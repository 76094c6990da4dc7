"""Makes the sum of a fragment on a thread, and on a GPU on a stream of its own, while the worker trains."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from paceline.backends.local.fragments import Contribution, FragmentSum, FragmentSummer
from paceline.collective.group import CollectiveFailed, pauses


class BackgroundSum:
    """One sum, which begins at once. `StreamingBackend` ends it with `result` or `cancel`, and both join the thread.

    Until then the thread reads `own`, the center's weights and the residuals, so none of them may change.
    """

    def __init__(self, summer: FragmentSummer, own: Contribution, stream: "torch.cuda.Stream | None") -> None:
        self._cancelled = threading.Event()
        self._future = Future[FragmentSum]()
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        self._thread = threading.Thread(target=self._run, args=(summer, own, stream), name="paceline-fragment")
        if threading.main_thread().is_alive():
            self._thread.start()
        else:  # No thread can start while the interpreter exits.
            self._thread.run()

    def result(self, is_wanted: Callable[[], bool]) -> FragmentSum:
        """Waits for the sum. Raises CollectiveFailed if that failed, or once `is_wanted` gives False."""
        for seconds in pauses():
            if wait([self._future], seconds).done:
                break
            if not is_wanted():
                raise CollectiveFailed("The membership changed.")
        self.cancel()
        return self._future.result()

    def cancel(self) -> None:
        """After this the group is of no use, unless the sum had ended."""
        self._cancelled.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, summer: FragmentSummer, own: Contribution, stream: "torch.cuda.Stream | None") -> None:
        try:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            total = summer.sum(own, lambda: not self._cancelled.is_set())
            if stream is not None:
                stream.synchronize()
            self._future.set_result(total)
        except Exception as error:
            self._future.set_exception(error)
