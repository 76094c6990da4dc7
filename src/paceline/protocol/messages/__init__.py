"""What tasks and the coordinator say to each other, by topic.

A task has one request in flight, and repeats it under the same number until it is answered.
A task is known by its incarnation: a random name that it never uses again after it is evicted.
"""
# ruff: noqa: F403

from paceline.protocol.alerts import *
from paceline.protocol.comparison import *
from paceline.protocol.failures import *
from paceline.protocol.messages.boundary import *
from paceline.protocol.messages.envelope import *
from paceline.protocol.messages.membership import *
from paceline.protocol.messages.recovery import *
from paceline.protocol.messages.server_log import *
from paceline.protocol.messages.work import *
from paceline.protocol.peers import *
from paceline.protocol.plan import *
from paceline.protocol.spec import *
from paceline.protocol.step import *
from paceline.protocol.view import *
