"""Carries encoded messages in any order, and drops or repeats some."""

import msgspec

from paceline.protocol import messages as m

_encode = msgspec.msgpack.Encoder().encode
_decode_event = msgspec.msgpack.Decoder(m.Event).decode
_decode_reply = msgspec.msgpack.Decoder(m.Reply).decode


class Network:
    def __init__(self, world):
        self._world = world
        self.flying = []
        """The receiver's name, or None for the coordinator, and the bytes."""

    def send(self, message, to=None):
        self.flying.append((to, _encode(message)))

    def deliver(self, position):
        world, packet = self._world, self.flying.pop(position)
        to, data = packet
        message = _decode_reply(data) if to else _decode_event(data)
        luck, loss = world.rng.random(), world.scenario.loss
        if luck < loss:
            world.after(10, lambda: self.retry(to or getattr(message, "sender", "")))
            return
        if luck < 2 * loss:
            world.after(world.rng.choice([3, 100]), lambda: self.flying.append(packet))
        if to is None:
            world.handle(message)
        elif (task := world.named.get(to)) and task.request and message.number == task.number:
            task.reply = task.reply or message

    def retry(self, name):
        if (task := self._world.named.get(name)) and task.request and not task.reply:
            self.send(task.request)
