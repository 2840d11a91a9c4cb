"""Today's client and server each against the other's recorded bytes, which must never change.

In a recording, ">" is a message from the client and "<" one from the server, in hexadecimal.
"""

import hmac
import json
import os
import socket
import struct
import subprocess
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ["PCOORD_BUILD"]) / "bin"
PATIENCE = 60
MAGIC = b"PCST"
HEARTBEAT, EVENTS, STATUS, ERRORS = 128, 6, 7, (128, 129)


def recording(name):
    lines = [line.partition("#")[0] for line in (HERE / name).read_text().splitlines()]
    return [(line[0], bytes.fromhex(line[1:])) for line in lines if line]


def blob(data):
    return struct.pack("<I", len(data)) + data


def read_message(stream):
    head = stream.read(4)
    if head == MAGIC:
        head += stream.read(5)
    return head + stream.read(int.from_bytes(head[-4:], "little"))


def lasting_part(hello):
    """Without the random bytes, the host and the pid."""
    job_len = int.from_bytes(hello[27:31], "little")
    host_at = 31 + job_len + 8
    host_len = int.from_bytes(hello[host_at : host_at + 4], "little")
    return hello[:5] + hello[9:11] + hello[27:host_at] + hello[host_at + 4 + host_len + 4 :][:9]


class Recordings(unittest.TestCase):
    def start(self, *command, **options):
        process = self.enterContext(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
        self.addCleanup(process.kill)
        return process

    def dial_server(self, token=""):
        env = {"PCOORD_TOKEN": token} if token else {}
        server = self.start(BIN / "pcoord", "serve", "127.0.0.1:0", env=env)
        port = int(server.stdout.readline().split(b":")[1])
        connection = self.enterContext(socket.create_connection(("127.0.0.1", port), PATIENCE))
        return self.enterContext(connection.makefile("rwb"))

    def assert_same_shape(self, got, recorded):
        """Text may be reworded, and objects may gain members."""
        self.assertIs(type(got), type(recorded))
        if isinstance(recorded, dict):
            for key in recorded:
                self.assert_same_shape(got[key], recorded[key])
        elif isinstance(recorded, list):
            for pair in zip(got, recorded, strict=True):
                self.assert_same_shape(*pair)

    def assert_reply(self, got, recorded):
        tag = None if recorded.startswith(MAGIC) else recorded[8]
        if tag in ERRORS:
            self.assertEqual(got[4:10].hex(), recorded[4:10].hex())
        elif tag in (EVENTS, STATUS):
            start = 17 if tag == EVENTS else 9
            self.assertEqual(got[4:start].hex(), recorded[4:start].hex())
            self.assert_same_shape(json.loads(got[start:]), json.loads(recorded[start:]))
        else:
            self.assertEqual(got.hex(), recorded.hex())

    def play_client(self, stream, messages):
        for side, message in messages:
            if side == ">":
                stream.write(message)
                stream.flush()
            else:
                self.assert_reply(read_message(stream), message)
        self.assertEqual(stream.read(), b"")

    def test_the_server_answers_a_recorded_client(self):
        self.play_client(self.dial_server(), recording("version_1.txt"))

    def test_the_server_answers_recorded_job_control(self):
        self.play_client(self.dial_server(), recording("version_1_job.txt"))

    def test_the_server_answers_recorded_allreduces(self):
        self.play_client(self.dial_server(), recording("version_1_allreduce.txt"))

    def test_the_server_answers_a_recorded_census_and_watch(self):
        self.play_client(self.dial_server(), recording("version_1_watch.txt"))

    def test_the_server_answers_recorded_votes(self):
        self.play_client(self.dial_server(), recording("version_1_vote.txt"))

    def test_the_client_works_with_a_recorded_server(self):
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(PATIENCE)
        tour = self.start(BIN / "protocol_tour", f"127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as connection, connection.makefile("rwb") as stream:
            connection.settimeout(PATIENCE)
            (_, hello), *rest = recording("version_1.txt")
            self.assertEqual(lasting_part(read_message(stream)), lasting_part(hello))
            for side, message in rest:
                if side == "<":
                    stream.write(message)
                    stream.flush()
                    continue
                while (got := read_message(stream))[8] == HEARTBEAT:
                    pass
                self.assertEqual(got.hex(), message.hex())
        self.assertEqual(tour.wait(PATIENCE), 0)

    def test_the_token_is_proved_as_the_manual_says(self):
        (_, hello), (_, welcome), *rest = recording("version_1.txt")
        stream = self.dial_server("secret")
        stream.write(hello)
        stream.flush()
        challenge = read_message(stream)
        self.assertEqual(challenge[:9], MAGIC + b"\x02\x10\0\0\0")

        def proof(side):
            return hmac.digest(b"secret", blob(side) + blob(hello) + blob(challenge[9:]), "sha256")

        proofs = [
            (">", MAGIC + b"\x03" + blob(proof(b"client"))),
            ("<", welcome[:9] + proof(b"server") + welcome[41:]),
        ]
        self.play_client(stream, proofs + rest)

    def test_a_later_version_is_refused_with_both_numbers(self):
        hello = recording("version_1.txt")[0][1]
        stream = self.dial_server()
        stream.write(hello[:9] + struct.pack("<H", 999) + hello[11:])
        stream.flush()
        refusal = read_message(stream)
        self.assertEqual((refusal[:5], refusal[9]), (MAGIC + b"\x05", 12))
        self.assertRegex(refusal[10:].decode(), r"(?s)(?=.*\b999\b)(?=.*\b1\b)")


if __name__ == "__main__":
    unittest.main()
