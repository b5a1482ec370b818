"""A strict subscriber of KV events in vLLM's ZeroMQ format, and vLLM's block hash."""

import hashlib

import cbor2
import msgpack
import zmq

from tests.support.grpc_stub import TIMEOUT_SECONDS

TOKENS_PER_BLOCK = 16
SEED_HASH = hashlib.sha256(cbor2.dumps("vllm-none-hash")).digest()
END_OF_REPLAY = [b"", b"", (-1).to_bytes(8, signed=True), b""]


def compute_block_hashes(token_ids):
    """Returns the `sha256_cbor` hash of each full block of an unsalted base-model prompt."""
    hashes = [SEED_HASH]
    for end in range(TOKENS_PER_BLOCK, len(token_ids) + 1, TOKENS_PER_BLOCK):
        block = (hashes[-1], token_ids[end - TOKENS_PER_BLOCK : end], None)
        hashes.append(hashlib.sha256(cbor2.dumps(block, canonical=True)).digest())
    return hashes[1:]


def connect_socket(socket_type, endpoint, max_queued_messages=0):
    socket = zmq.Context.instance().socket(socket_type)
    socket.rcvtimeo, socket.linger, socket.rcvhwm = TIMEOUT_SECONDS * 1000, 0, max_queued_messages
    if socket_type == zmq.SUB:
        socket.subscribe("")
    socket.connect(endpoint)
    return socket


def read_replay(socket):
    """Returns the frames of each batch, without the delimiter."""
    return [frames[1:] for frames in iter(socket.recv_multipart, END_OF_REPLAY)]


class BlockIndex:
    """A router's index. It asserts that each event is consistent with the earlier events."""

    def __init__(self):
        self.blocks = set()  # Pairs of a hash and a medium.
        self.events = []
        self.sequence_number = None

    def get_hashes(self):
        return {block_hash for block_hash, _ in self.blocks}

    def apply_message(self, frames):
        _, sequence_frame, payload = frames
        sequence_number = int.from_bytes(sequence_frame)
        assert self.sequence_number in (None, sequence_number - 1), "the stream has a gap"
        self.sequence_number = sequence_number
        self.apply_payload(payload)

    def apply_payload(self, payload):
        for event in msgpack.unpackb(payload)[1]:
            self.events.append(event)
            blocks = {(value, event["medium"]) for value in event.get("block_hashes", [])}
            if event["type"] == "BlockStored":
                assert self.blocks.isdisjoint(blocks), event
                assert len(event["token_ids"]) == len(blocks) * event["block_size"], event
                parent_hash = event["parent_block_hash"]
                assert parent_hash is None or parent_hash in self.get_hashes(), event
                self.blocks |= blocks
            elif event["type"] == "BlockRemoved":
                assert blocks <= self.blocks, event
                self.blocks -= blocks
            else:
                assert event == {"type": "AllBlocksCleared"}, event
                self.blocks.clear()
