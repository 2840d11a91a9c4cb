"""A scripted Unity build, on the real mlagents_envs stubs and grpcio.

It plays the scenario named by --scenario, and writes all that it receives to $PLAYER_RECORD.
"""

import io
import json
import os
import struct
import sys
import uuid

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import PNG
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from PIL import Image

ECHO_CHANNEL = uuid.UUID("621f0a70-4f87-11ea-a6bf-784f4387d1f7")
ANALYTICS_CHANNEL = uuid.UUID("b664a4a9-d86f-5a5f-95cb-e8353a7e8356")
HEIGHT, WIDTH = 5, 7

SCENARIO = sys.argv[sys.argv.index("--scenario") + 1]
random = np.random.default_rng(1)


def note(entry):
    with open(os.environ["PLAYER_RECORD"], "a") as record:
        print(json.dumps(entry, sort_keys=True), file=record)


def add_floats(agent, name, shape, **fields):
    observation = agent.observations.add(name=name, shape=shape, **fields)
    observation.float_data.data.extend(random.normal(size=int(np.prod(shape))).tolist())


def add_camera(agent, name, channels, files, mapping=()):
    data = io.BytesIO()
    for _ in range(files):
        Image.fromarray(random.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)).save(
            data, "PNG"
        )
    agent.observations.add(
        name=name,
        shape=[channels, HEIGHT, WIDTH],
        compression_type=PNG,
        compressed_data=data.getvalue(),
        compressed_channel_mapping=mapping,
        dimension_properties=[1, 2, 2],
    )


def observe_walker(agent):
    add_floats(agent, "joints", [6])
    add_floats(agent, "goal", [2], observation_type=1, dimension_properties=[1])
    add_floats(agent, "neighbours", [3, 2], dimension_properties=[4, 1])
    if random.random() < 0.7:
        agent.action_mask.extend((random.random(5) < 0.4).tolist())
    agent.group_id, agent.group_reward = agent.id % 2 + 1, random.normal()


def observe_seer(agent):
    add_camera(agent, "colour", 3, files=1)
    add_camera(agent, "grey", 1, files=1)
    add_camera(agent, "grid", 5, files=2)
    add_camera(agent, "stacked grey", 2, files=2, mapping=[0, 0, 0, 1, 1, 1])
    add_camera(agent, "padded", 4, files=2, mapping=[2, 0, 1, 3, -1, -1])
    add_floats(agent, "raw", [2, HEIGHT, WIDTH])


def observe_large(agent):
    data = io.BytesIO()
    Image.fromarray(random.integers(256, size=(1000, 1000, 3), dtype=np.uint8)).save(data, "PNG")
    agent.observations.add(
        shape=[3, 1000, 1000], compression_type=PNG, compressed_data=data.getvalue()
    )


# Each behaviour's first step, its observations, and its brain parameters.
BEHAVIORS = {
    "Walker?team=0": (
        0,
        observe_walker,
        {
            "action_spec": {
                "num_continuous_actions": 2,
                "num_discrete_actions": 2,
                "discrete_branch_sizes": [3, 2],
            }
        },
    ),
    "Seer": (
        2,
        observe_seer,
        {"action_spec": {"num_discrete_actions": 1, "discrete_branch_sizes": [4]}},
    ),
    "OldContinuous": (
        1,
        lambda agent: add_floats(agent, "", [3]),
        {"vector_action_size_deprecated": [3], "vector_action_space_type_deprecated": 1},
    ),
    "OldDiscrete": (
        5,
        lambda agent: add_floats(agent, "", [1]),
        {"vector_action_size_deprecated": [2, 2, 5]},
    ),
}
if SCENARIO == "large":
    BEHAVIORS = {"Large": (0, observe_large, {"action_spec": {"num_continuous_actions": 1}})}


def report(step, echoes):
    message = UnityMessageProto(header={"status": 200})
    output = message.unity_output
    output.rl_output.side_channel = b"".join(
        ECHO_CHANNEL.bytes_le + struct.pack("<i", len(payload)) + payload[::-1]
        for payload in echoes
    )
    for name, (first_step, observe, brain) in BEHAVIORS.items():
        if step == first_step:
            output.rl_initialization_output.brain_parameters.add(brain_name=name, **brain)
        elif step < first_step or random.random() < 0.2:
            continue
        agents = output.rl_output.agentInfos[name].value
        for number in random.permutation(6)[: 2 if step == first_step else random.integers(5)]:
            agent = agents.add(id=int(number) - 1, reward=random.normal())
            agent.done = bool(step > first_step and random.random() < 0.3)
            agent.max_step_reached = bool(agent.done and random.random() < 0.5)
            observe(agent)
    return message


def side_messages(records):
    while records:
        end = 20 + struct.unpack_from("<i", records, 16)[0]
        yield uuid.UUID(bytes_le=records[:16]), records[20:end]
        records = records[end:]


def main():
    note(sys.argv[1:])
    port = sys.argv[sys.argv.index("--mlagents-port") + 1]
    stub = UnityToExternalProtoStub(grpc.insecure_channel(f"localhost:{port}"))

    def exchange(message):
        try:
            reply = stub.Exchange(message)
        except grpc.RpcError as error:
            note([error.code().name, error.details()])
            sys.exit(1)
        inputs = reply.unity_input.rl_input
        # Only Python reports its own version for Unity's analytics.
        sides = [
            side for side in side_messages(inputs.side_channel) if side[0] != ANALYTICS_CHANNEL
        ]
        if inputs.side_channel:
            inputs.ClearField("side_channel")
        note([MessageToDict(reply), [(str(channel), payload.hex()) for channel, payload in sides]])
        if reply.header.status != 200:
            sys.exit(0)
        return inputs.command, [payload for channel, payload in sides if channel == ECHO_CHANNEL]

    hello = UnityMessageProto(header={"status": 200})
    identity = hello.unity_output.rl_initialization_output
    identity.name, identity.package_version = "Scripted", "3.0.0"
    identity.communication_version = "2.0.0" if SCENARIO == "newer" else "1.5.0"
    identity.capabilities.baseRLCapabilities = True
    exchange(hello)
    command, echoes = exchange(UnityMessageProto(header={"status": 200}))
    assert command == RESET
    for step in range(1000):
        if step == 4 and SCENARIO == "crash":
            os._exit(3)
        if step == 4 and SCENARIO == "stop":
            exchange(UnityMessageProto(header={"status": 400}))
        _, echoes = exchange(report(step, echoes))


main()
