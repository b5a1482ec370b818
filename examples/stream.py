"""Streams a completion from a Caravan server, with only the generated gRPC stubs."""

import sys

import grpc
from caravan.v1 import inference_pb2, inference_pb2_grpc


def main(address: str) -> None:
    request = inference_pb2.GenerateRequest(
        prompt="The three primary colors are",
        max_tokens=32,
        sampling=inference_pb2.Sampling(temperature=0.7, seed=1),
    )
    with grpc.insecure_channel(address) as channel:
        for response in inference_pb2_grpc.InferenceStub(channel).GenerateStream(request):
            print(response.outputs[0].text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051")
