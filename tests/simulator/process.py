"""A simulated process: a generator that yields wherever it could be delayed, frozen or killed."""

from paceline.protocol import messages as m


class Retired(Exception):
    pass


class Refusal(Exception):
    def __init__(self, error, text):
        super().__init__(f"{error}: {text}")
        self.error, self.text = error, text


class Unavailable(Exception):
    """The shared state cannot be had just now."""


class Interrupted(Exception):
    """A signal, or an error in the script."""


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

    def send(self, body):
        self.number += 1
        self.request, self.reply = m.Request(self.name, self.number, body), None
        self.world.network.send(self.request)

    def take(self):
        reply, self.request = self.reply, None
        self.view = reply.view or self.view
        if isinstance(reply.body, m.Refused):
            raise Refusal(reply.body.error, reply.body.text)
        if isinstance(reply.body, m.Retired):
            raise Retired
        return reply.body

    def call(self, body):
        self.send(body)
        at = f"Next {body.wants}" if isinstance(body, m.Next) else type(body).__name__
        yield from self.pause(at, lambda: self.reply)
        return self.take()

    def enter(self):
        world, scenario = self.world, self.world.scenario
        hello = m.Hello(self.role, self.index, scenario.workers, scenario.servers, scenario.copies)
        while True:
            world.rename(self)
            self.view = m.View()
            try:
                if isinstance((yield from self.call(hello)), m.Ok):
                    return
            except Retired:
                pass
            yield from self.sleep(30)

    def sleep(self, ticks):
        woken = []
        self.world.after(ticks, lambda: woken.append(True))
        yield lambda: woken
