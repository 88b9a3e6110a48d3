"""The parts of a chat completion that are read. The `openai` client does not validate a reply, so these do."""

from pydantic import BaseModel, Field

LOWEST_LOGPROB = -9999.0  # what OpenAI gives for an impossible token


class Token(BaseModel):
    token: str = ""
    logprob: float | None = Field(default=None, allow_inf_nan=False)  # llama.cpp writes minus infinity as null
    utf8: list[int] | None = Field(default=None, alias="bytes")
    top_logprobs: list["Token"] | None = None

    @property
    def piece(self) -> bytes:
        """A token can hold part of a character, which its text cannot show."""
        if self.utf8 is None:
            return self.token.encode(errors="replace")
        return bytes(byte % 256 for byte in self.utf8)

    @property
    def log_probability(self) -> float:
        return LOWEST_LOGPROB if self.logprob is None else min(0.0, self.logprob)


class Logprobs(BaseModel):
    content: list[Token] | None = None


class Function(BaseModel):
    name: str
    arguments: str | dict = ""


class ToolCall(BaseModel):
    id: str | None = None
    function: Function


class Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None  # llama.cpp and DeepSeek
    reasoning: str | None = None  # vLLM and Ollama
    tool_calls: list[ToolCall] | None = None


class Choice(BaseModel):
    message: Message
    finish_reason: str | None = None
    logprobs: Logprobs | None = None

    @property
    def tokens(self) -> list[Token]:
        return (self.logprobs.content if self.logprobs else None) or []


class Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None
