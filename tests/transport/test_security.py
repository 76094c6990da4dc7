"""Who gets in, what an eavesdropper sees, and who can open shared memory."""

import errno
import os
import pwd
import re
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import zmq
from zmq.utils.monitor import recv_monitor_message

import paceline
from hosts.wire import ask, echo, environment, recorder
from paceline.errors import ClusterError
from paceline.tensors import codec
from paceline.transport import shared_memory
from paceline.transport.channel import Channel
from paceline.transport.listener import Listener
from paceline.transport.security import job_keys

SECRET, OTHER = "the secret of this job", "the secret of another job"
SETTINGS = {
    "none": {},
    "secret": {"secret": SECRET},
    "other": {"secret": OTHER},
    "secret-off": {"secret": SECRET, "encryption": "off"},
    "other-off": {"secret": OTHER, "encryption": "off"},
}


def connect(address, **variables):
    with environment(**variables):
        return closing(Channel(address, 10))


@pytest.mark.parametrize("encryption", ["on", "off"])
def test_beyond_loopback_needs_a_secret_and_the_refusal_makes_one(encryption):
    """Each refusal comes before any socket is bound or connected."""
    with environment(encryption=encryption):
        with pytest.raises(ClusterError, match="PACELINE_SECRET is not set"):
            paceline.Cluster(["node-a.invalid:2222", "node-b.invalid:2222"], role="worker", index=0)
        with pytest.raises(ClusterError, match="PACELINE_SECRET is not set") as refusal:
            Listener("0.0.0.0:*", 10)
    recipe = re.search(r'`python -c "(.+)"`', str(refusal.value))[1]
    made = subprocess.check_output([sys.executable, "-c", recipe], text=True)
    with echo(secret=made) as (address, _), connect(address, secret=made.strip()) as channel:
        assert ask(channel, b"hello") == b"hello"


def test_a_short_secret_is_refused_and_not_shown():
    with environment("hunter2"), pytest.raises(ClusterError, match=r"fewer than 16 .* Make one") as refusal:
        Listener("127.0.0.1:*", 10)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("ours", ["none", "secret", "secret-off"])
def test_only_the_same_secret_and_setting_get_in(ours):
    with echo(**SETTINGS[ours]) as (address, heard):
        for theirs in sorted(SETTINGS.keys() - {ours}):
            with connect(address, **SETTINGS[theirs]) as channel:
                for _ in range(2):  # A task that was turned away still says goodbye.
                    with pytest.raises(ClusterError, match=r"turned this one away.*PACELINE_SECRET"):
                        ask(channel, theirs.encode())
        with connect(address, **SETTINGS[ours]) as channel:
            ask(channel, b"ours")
    assert heard == [b"ours"]


def test_knowing_the_servers_public_key_is_not_enough():
    with environment(SECRET):
        public = zmq.curve_public(job_keys().server)
    with echo(secret=SECRET) as (address, heard), zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.curve_serverkey = 0, public
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with client.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            client.connect(f"tcp://{address}")
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
            client.disable_monitor()
    assert heard == []


@pytest.mark.parametrize("hang_ups", [3, 4, 9])
def test_a_proxy_whose_target_starts_late_is_not_taken_for_a_wrong_secret(hang_ups):
    with (
        echo(secret=SECRET) as (target, _),
        recorder(target, hang_ups) as (address, _),
        connect(address, secret=SECRET) as channel,
    ):
        assert ask(channel, b"hello") == b"hello"


@pytest.mark.parametrize(("encryption", "is_visible"), [("on", False), ("off", True)])
def test_an_eavesdropper_sees_tensors_only_with_encryption_off_and_never_the_secret(encryption, is_visible):
    marker, variables = torch.arange(1000.0), {"secret": SECRET, "encryption": encryption}
    packed, frames = codec.pack(marker)
    with (
        echo(**variables) as (target, _),
        recorder(target) as (address, sent),
        connect(address, **variables) as channel,
    ):
        ask(channel, b"header", frames)
        assert torch.equal(codec.unpack(packed, channel.receive_rest()), marker)
    assert len(sent) == 2
    for stream in sent.values():
        assert len(stream) > marker.nbytes and SECRET.encode() not in stream
        assert (marker[500:508].numpy().tobytes() in stream) == is_visible


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_cannot_open_our_shared_memory():
    named = set(os.listdir("/dev/shm"))
    handle, memory = shared_memory.create(4096)
    memory[:6] = b"marker"
    read = ["cat", f"/proc/{handle.pid}/fd/{handle.descriptor}"]
    nobody = pwd.getpwnam("nobody")
    try:
        assert b"marker" in subprocess.check_output(read)
        theirs = subprocess.run(
            read, user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[], env={"LC_ALL": "C"}, capture_output=True
        )
        assert theirs.stdout == b"" and os.strerror(errno.EACCES).encode() in theirs.stderr
        assert not any("paceline" in name for name in set(os.listdir("/dev/shm")) - named)
    finally:
        os.close(handle.descriptor)
