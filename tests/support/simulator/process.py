"""A simulated process: a generator that yields wherever it could be delayed, frozen or killed."""

from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError


class Interrupted(Exception):
    """A signal, or an error in the script."""


class Caught(Exception):
    """A signal in the middle of a vote, after which the script goes on."""


class Violation(AssertionError):
    """A promise is broken."""


def require(condition, text):
    if not condition:
        raise Violation(text)


class Process:
    """`run` yields None to let others go first, or a function that says when it can go on."""

    role = ""

    def __init__(self, world, index):
        self.world, self.index = world, index
        self.name, self.number, self.view = "", 0, m.View()
        self.request = self.reply = self.until = None
        self.at = "Hello"
        self.alive, self.frozen = True, False
        self.pace = world.rng.choice([1, 1, 1, 0.3, 0.1])
        self.steps = self.run()

    def run(self):
        raise NotImplementedError

    def pause(self, at, until=None):
        self.at = at
        self.world.faults.notice(self)
        yield until

    def send(self, body, report=None):
        self.number += 1
        self.request, self.reply = m.Request(self.name, self.number, body, report), None
        self.world.network.send(self.request)

    def take(self):
        reply, self.request = self.reply, None
        self.view = reply.view or self.view
        return reply

    def call(self, body):
        self.send(body)
        yield from self.pause(type(body).__name__, lambda: self.reply)
        return self.take().answer()

    def enter(self):
        world, scenario = self.world, self.world.scenario
        hello = m.Hello(self.role, self.index, scenario.workers, scenario.servers, scenario.copies)
        while True:
            world.rename(self)
            self.view = m.View()
            try:
                if isinstance((yield from self.call(hello)), m.Ok):
                    self.log = world.log_of[self.name]
                    return
            except EvictedError:
                pass
            yield from self.sleep(30)

    def sleep(self, ticks):
        woken = []
        self.world.after(ticks, lambda: woken.append(True))
        yield lambda: woken
