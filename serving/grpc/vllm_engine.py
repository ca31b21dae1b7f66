"""`vllm.grpc.engine.VllmEngine`, which routers speak."""

import asyncio
import contextlib
import datetime
import functools
import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

import jax_engine
from jax_engine.serving.core.failures import RequestError
from jax_engine.serving.core.service import RequestHandle, Service
from jax_engine.serving.grpc import vllm_generate

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["VllmEngine"]
_CHUNK_BYTES = 2**16
_DEFAULT_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class VllmEngine:
    """The servicer of vLLM's gRPC API, which takes and returns token ids."""

    Generate = staticmethod(vllm_generate.generate)

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Embed(self, request: pb.EmbedRequest, handle: RequestHandle) -> pb.EmbedResponse:
        handle.client_id = request.request_id
        prompt = {"prompt_token_ids": list(request.tokenized.input_ids)}
        [result] = await handle.pool(handle.llm.embed, [prompt])
        vector = result.outputs.embedding
        return pb.EmbedResponse(
            embedding=vector, prompt_tokens=len(result.prompt_token_ids), embedding_dim=len(vector)
        )

    async def Abort(self, request: pb.AbortRequest, tenant: int) -> pb.AbortResponse:
        ids = set(request.request_ids) - {""}
        for handle in self._service.handles:
            if handle.tenant == tenant and handle.client_id in ids:
                handle.abort()
        return pb.AbortResponse()

    async def HealthCheck(self) -> pb.HealthCheckResponse:
        cause = self._service.why_not_ready
        return pb.HealthCheckResponse(healthy=cause is None, message=cause or "ready")

    async def FlushCache(self, request: common_pb2.FlushCacheRequest) -> Any:
        service = self._service
        with contextlib.suppress(TimeoutError):
            if request.timeout_s > 0:
                await asyncio.wait_for(service.is_idle.wait(), request.timeout_s)
        if service.handles:
            cause = f"{len(service.handles)} requests are open"
            return common_pb2.FlushCacheResponse(success=False, message=cause)
        return common_pb2.FlushCacheResponse(success=await service.llm.reset_prefix_cache())

    async def StartProfile(self, request: common_pb2.StartProfileRequest) -> Any:
        for field, _ in request.ListFields():
            raise RequestError(HTTPStatus.NOT_IMPLEMENTED, None, f"{field.name} is not supported")
        await self._service.profiler.set_running(True)
        return common_pb2.ProfileResponse(success=True)

    async def StopProfile(self, _: common_pb2.StopProfileRequest) -> Any:
        await self._service.profiler.set_running(False)
        return common_pb2.ProfileResponse(success=True)

    async def GetModelInfo(self, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        service, llm = self._service, self._service.llm
        model, generates = llm.model_info, "generate" in llm.supported_tasks
        tokenizer = llm.get_tokenizer() if model.tokenizer_files else None
        defaults, neutral = vars(jax_engine.SamplingParams()), vars(jax_engine.SamplingParams())
        if generates:
            defaults = vars(llm.get_default_sampling_params())
        own = {name: defaults[name] for name in _DEFAULT_FIELDS if defaults[name] != neutral[name]}
        return pb.GetModelInfoResponse(
            model_path=service.model,
            served_model_name=service.names[0],
            tokenizer_path=service.tokenizer_name,
            is_generation=generates,
            max_context_length=llm.max_model_len,
            max_req_input_len=llm.max_model_len - generates,
            vocab_size=llm.info.vocab_size,
            model_type=model.config.get("model_type"),
            architectures=model.config.get("architectures"),
            eos_token_ids=model.eos_token_ids,
            pad_token_id=getattr(tokenizer, "pad_token_id", None),
            bos_token_id=getattr(tokenizer, "bos_token_id", None),
            default_sampling_params_json=json.dumps(own) if own else "",
        )

    async def GetServerInfo(self, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        service, info = self._service, self._service.llm.info
        parser = service.parsers.reasoning
        return pb.GetServerInfoResponse(
            active_requests=len(service.handles),
            last_receive_timestamp=service.last_request_at,
            uptime_seconds=time.time() - service.started_at,
            server_type="vllm-grpc",  # It names the protocol.
            data_parallel_size=1,  # The engine chooses the replica, so a router sees one.
            block_size=info.block_size,
            attention_backend=info.attention_kernel,
            model_dtype=info.dtype,
            max_num_seqs=info.max_running_seqs,
            engine_reasoning_parser=parser,
            constrained_decoding_start="after_reasoning" if parser else "first_token",
        )

    async def GetLoads(self, request: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
        stats, info = self._service.llm.stats, self._service.llm.info
        usage = stats.used_pages / stats.total_pages
        load = pb.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=stats.used_pages * info.block_size,
            max_total_num_tokens=stats.total_pages * info.block_size,
            token_usage=usage,
            utilization=usage,
            max_running_requests=info.max_running_seqs,
            num_waiting_uncached_tokens=stats.waiting_tokens,
            gen_throughput=self._service.metrics.output_rate,
            cache_hit_rate=self._service.metrics.hit_rate,
        )
        return pb.GetLoadsResponse(
            timestamp=datetime.datetime.now(datetime.UTC).isoformat(),
            version=jax_engine.__version__,
            dp_rank_count=1,
            loads=[] if request.dp_rank else [load],
        )

    async def GetTokenizer(self, _: object) -> AsyncIterator[common_pb2.GetTokenizerChunk]:
        archive = await asyncio.to_thread(lambda: self._tokenizer_archive)
        for start in range(0, len(archive), _CHUNK_BYTES):
            is_last = start + _CHUNK_BYTES >= len(archive)
            yield common_pb2.GetTokenizerChunk(
                data=archive[start : start + _CHUNK_BYTES],
                sha256=hashlib.sha256(archive).hexdigest() if is_last else "",
            )

    @functools.cached_property
    def _tokenizer_archive(self) -> bytes:
        """A router renders conversations itself, so it gets the template that is in force."""
        if not (paths := self._service.llm.model_info.tokenizer_files):
            status = HTTPStatus.PRECONDITION_FAILED
            raise RequestError(status, None, "this server has --skip-tokenizer-init")
        files = {name: path.read_bytes() for name, path in paths.items()}
        if (template := self._service.options.chat_template) is not None:
            settings = json.loads(files.get("tokenizer_config.json", b"{}"))
            files.pop("chat_template.json", None)
            files["chat_template.jinja"] = template.encode()
            files["tokenizer_config.json"] = json.dumps(
                settings | {"chat_template": template}
            ).encode()
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, data in files.items():  # Undated, so that replicas give the same digest.
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()
