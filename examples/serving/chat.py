"""OpenAI's chat completions API, over a stream of tokens. Nothing here moves a cache."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator
from transformers import AutoConfig, AutoTokenizer

import akv

from .wire import Chunks, Messages, Reply


class Strict(BaseModel, extra="forbid"):
    """A model that refuses unknown options unless they are null: they might change the answer."""

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "user", "assistant"]
    content: Annotated[str, Field(min_length=1)]

    @field_validator("content", mode="before")
    @classmethod
    def join_parts(cls, content: Any) -> Any:
        if isinstance(content, list):
            return "".join(TextPart.model_validate(part).text for part in content)
        return content


class Chat(Strict):
    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    # Decoding is greedy, so each of these options has only one allowed value.
    temperature: Literal[0] = 0
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    logprobs: Literal[False] = False
    n: Literal[1] = 1
    # These options make no difference to greedy decoding.
    top_p: float = 1
    seed: int = 0
    user: str = ""


def problem(message: str, kind: str, param: str | None, code: str | None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(message: str, param: str, code: str | None = None, status: int = 400) -> Response:
    return JSONResponse(problem(message, "invalid_request_error", param, code), status)


def failure(error: akv.AkvError) -> dict[str, Any]:
    return problem(str(error), "server_error", None, type(error).__name__)


async def whole(pieces: Messages, head: dict[str, Any]) -> Chunks:
    parts = [piece async for piece in pieces]
    message = {"role": "assistant", "content": "".join(part["text"] for part in parts)}
    choice = {"index": 0, "message": message, "finish_reason": parts[-1]["finish_reason"]}
    yield json.dumps(
        {**head, "object": "chat.completion", "choices": [choice], "usage": parts[-1]["usage"]}
    )


async def events(pieces: Messages, head: dict[str, Any], with_usage: bool) -> Chunks:
    def event(**fields: Any) -> str:
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', **fields})}\n\n"

    role = {"role": "assistant"}  # in the first chunk only
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                delta, role = {**role, "content": piece["text"]}, {}
                choice = {"index": 0, "delta": delta, "finish_reason": piece["finish_reason"]}
                yield event(choices=[choice])
    except akv.AkvError as error:
        if role:
            raise  # nothing has been sent yet, so the HTTP status can report the error
        yield f"data: {json.dumps(failure(error))}\n\n"
        return
    if with_usage:
        yield event(choices=[], usage=piece["usage"])
    yield "data: [DONE]\n\n"


def add_chat_api(
    app: FastAPI, model: str, context: int, generate: Callable[[str, list[int], int], Messages]
) -> None:
    tokenizer, config = AutoTokenizer.from_pretrained(model), AutoConfig.from_pretrained(model)
    context = min(context, getattr(config, "max_position_embeddings", context))
    if not tokenizer.chat_template:
        raise ValueError(f"{model} has no chat template")

    async def detokenize(steps: Messages, prompt_tokens: int) -> Messages:
        ids, sent, details = [], 0, {}
        async with aclosing(steps):
            async for step in steps:
                ids.append(step["token"])
                details.setdefault("cached_tokens", step["cached"])  # a retry's has the reply too
                reason, total = step["finish_reason"], prompt_tokens + len(ids)
                text = tokenizer.decode(
                    ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
                if not reason:
                    text = text.rstrip("\ufffd")  # part of a character: the next token has more
                usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(ids)}
                usage |= {"total_tokens": total, "prompt_tokens_details": details}
                yield {"text": text[sent:], "finish_reason": reason, "usage": usage}
                sent = max(sent, len(text))

    @app.post("/v1/chat/completions")
    async def complete(chat: Chat) -> Response:
        if chat.model != model:
            return refusal(f"the only model here is {model!r}", "model", "model_not_found", 404)
        messages = [message.model_dump() for message in chat.messages]
        try:
            encoded = await asyncio.to_thread(
                tokenizer.apply_chat_template, messages, add_generation_prompt=True
            )
        except TemplateError as error:
            return refusal(str(error), "messages")
        ids = encoded["input_ids"]
        max_tokens = chat.max_completion_tokens or chat.max_tokens or max(context - len(ids), 1)
        if len(ids) + max_tokens > context:
            message = f"{len(ids)} tokens of prompt and {max_tokens} of reply exceed {context}"
            return refusal(message, "messages", "context_length_exceeded")
        key = f"chatcmpl-{uuid.uuid4().hex}"
        head = {"id": key, "created": int(time.time()), "model": model}
        pieces = detokenize(generate(key, ids, max_tokens), len(ids))
        if chat.stream:
            with_usage = chat.stream_options.get("include_usage", False)
            return Reply(events(pieces, head, with_usage), "text/event-stream")
        return Reply(whole(pieces, head), "application/json")

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:]))
        reason = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        return refusal(f"{param or 'body'}: {reason}", param)

    @app.exception_handler(akv.AkvError)
    async def failed(_: Request, error: akv.AkvError) -> Response:
        return JSONResponse(failure(error), 500 if error.retry == "give_up" else 503)
