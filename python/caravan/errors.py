"""The exceptions of the package. Their messages come from the server."""

import grpc


class CaravanError(Exception):
    """The base class. `code` is the call's gRPC status, or None if no call failed."""

    def __init__(self, message: str, code: grpc.StatusCode | None = None) -> None:
        super().__init__(message)
        self.code = code


class InvalidRequestError(CaravanError, ValueError):
    """The request has an invalid or unknown field, or the model cannot serve it."""


class RequestTimeoutError(CaravanError, TimeoutError):
    """The call exceeded the client's `timeout`."""


class ServerUnavailableError(CaravanError, ConnectionError):
    """The server is unreachable, is shutting down or has exited."""


class ServerStartError(CaravanError):
    """The server of an `LLM` rejected a keyword argument, or could not load the model."""


_ERROR_CLASSES: dict[grpc.StatusCode, type[CaravanError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.ALREADY_EXISTS: InvalidRequestError,
    grpc.StatusCode.DEADLINE_EXCEEDED: RequestTimeoutError,
    grpc.StatusCode.UNAVAILABLE: ServerUnavailableError,
}


def create_status_error(code: grpc.StatusCode, message: str) -> CaravanError:
    return _ERROR_CLASSES.get(code, CaravanError)(message, code)
