"""The error that the server sends to a client."""

from typing import Any


class ApiError(Exception):
    """An error in the OpenAI API's form. `param` names the request's field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def to_dict(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": dict(message=str(self), type=kind, param=self.param, code=self.code)}
