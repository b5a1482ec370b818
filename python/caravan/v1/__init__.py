"""The messages and gRPC stubs that the build generates from proto/caravan/v1/."""
