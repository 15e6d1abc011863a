"""What a pass, `set_epoch` and a loaded state mean. Every rule is a pure function, and all of them are here.

A *pass* is one `for` loop from its start to its end. An *epoch number* is what the user gives to `set_epoch`. The two
are the same, except in a resumed loop that counts its epochs from 0 again. Its numbers then stand for the passes from
the loaded one on, for as long as they count up, because taking them literally would repeat data:

    load a state of pass 2    set_epoch(0)    set_epoch(1)    set_epoch(2)    set_epoch(0)
                              stays in 2      pass 3          pass 4          pass 0
"""

from typing import NamedTuple

from ..errors import StateError
from .run import Position


class Standing(NamedTuple):
    """A position, and how it came about. A rule that stays in place returns the very same `position` object."""

    position: Position
    epoch: int | None = None  # the number last given to `set_epoch`
    lag: int = 0  # how far those numbers are behind the passes
    is_just_loaded: bool = False
    has_moved: bool = False  # since it was last put somewhere


class WorkerNews(NamedTuple):
    """What a DataLoader's worker knows when one of its loops begins."""

    is_first_loop: bool
    used_pass: int | None = None  # that earlier workers have trained on, since the parent last chose a position
    is_finished: bool = False  # whether they got to its end
    selected_pass: int | None = None  # by the parent, since this worker's last loop
    has_parent_loaded: bool = False  # a state, in that time


def restart(standing: Standing, pass_number: int) -> Standing:
    return Standing(standing.position.start_of(pass_number), standing.epoch, standing.lag)


def load(standing: Standing, position: Position) -> Standing:
    # torchdata loads only once the loop has begun, so an epoch number may be there already.
    return Standing(position, standing.epoch, _lag(position.pass_number, standing.epoch), is_just_loaded=True)


def select(standing: Standing, epoch: int, counts_steps: bool = False) -> Standing:
    """`set_epoch`: go to the start of a pass, unless we are in it, or that would undo a resume.

    A loader with `steps=` ends its loops in the middle of a pass. Its epoch numbers count those loops, so it goes on.
    """
    pass_number = standing.position.pass_number
    counts_up = standing.epoch is not None and epoch - standing.epoch in (0, 1)
    if counts_steps and (counts_up or standing.is_just_loaded or (standing.epoch is None and standing.has_moved)):
        return standing._replace(epoch=epoch)
    lag = _lag(pass_number, epoch) if standing.is_just_loaded else standing.lag if counts_up else 0
    standing = standing._replace(epoch=epoch, lag=lag)
    return standing if epoch + lag == pass_number else restart(standing, epoch + lag)


def take_batch(standing: Standing) -> Standing:
    return standing._replace(is_just_loaded=False, has_moved=True)


def skip_batches(standing: Standing) -> Standing:
    """A state that was just loaded stays so, since the loop that follows may count its epochs from 0."""
    return standing._replace(has_moved=True)


def end_pass(standing: Standing, tokens_in_pass: int | None = None) -> Standing:
    """The next pass is due. Workers end one by one, so each stays in its pass until their loader starts another."""
    position = standing.position
    if position.worker:
        return standing
    return take_batch(standing._replace(position=position.start_of(position.pass_number + 1, tokens_in_pass)))


def lend(start: Standing) -> Standing:
    """For the dataset's starting point, once a loop has begun: the loaded state is no longer news."""
    return start._replace(is_just_loaded=False)


def follow_workers(standing: Standing, resumed_pass: int | None) -> Standing:
    """In a parent whose workers have run: they have used up its position, and torchdata may have given them another."""
    if resumed_pass is None:
        return restart(standing, standing.position.pass_number)
    standing = standing._replace(lag=_lag(resumed_pass, standing.epoch))
    return restart(standing, max(resumed_pass, standing.position.pass_number))


def begin_worker_loop(own: Standing, start: Standing, news: WorkerNews) -> Standing:
    """A worker's prefetched batches are lost after `break`, so its next loop never continues the last one."""
    pass_number = own.position.pass_number
    if not news.is_first_loop:
        if news.has_parent_loaded:
            raise StateError("A loaded state cannot reach running persistent workers. Make a new DataLoader.")
        return restart(own, pass_number + 1 if news.selected_pass is None else news.selected_pass)
    if own.has_moved:  # what the parent took of this pass, by looking at a block say, is not the worker's to skip
        own = start
    return after_pass(own if own.position.pass_number == pass_number else restart(own, pass_number), news.used_pass)


def after_pass(standing: Standing, used_pass: int | None) -> Standing:
    """Go on to the pass after one that DataLoader workers have trained on, unless we are further already."""
    if used_pass is None or standing.position.pass_number > used_pass:
        return standing
    return restart(standing, used_pass + 1)


def _lag(pass_number: int, epoch: int | None) -> int:
    return 0 if epoch is None else max(0, pass_number - epoch)
