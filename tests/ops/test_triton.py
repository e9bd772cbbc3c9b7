"""The Triton kernel: in the interpreter, compiled ahead of time, and, marked `gpu`, on a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

from sparsevid import sparse_attention
from sparsevid.ops import block_sparse_attention
from sparsevid.ops.problem import Problem
from sparsevid.ops.triton import TritonBackend, default_tiles, kernel_arguments, scoring_arguments
from tests.support.exact import assert_matches, exact_attention, randn, relative_error, to_sabi
from tests.support.kernel_cases import KernelCases, tail_of

triton = pytest.importorskip("triton")

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
SHARED_MEMORY_KB = {80: 163, 89: 99, 90: 227, 100: 227}


class TritonCases(KernelCases):
    def test_offsets_past_two_to_the_31(self):
        storage = torch.empty(2**31 + 2**22, dtype=torch.float16, device=self.device)
        spread = storage.as_strided((1, 1, 1025, 64), (64, 64, 2**21, 1))
        x = randn(1, 1, 1025, 64, dtype=torch.float16)
        spread.copy_(x)
        sabi = to_sabi(torch.arange(9).view(1, 1, 1, 9) >= 7).to(self.device)
        for capability in (80, 90) if self.device == "cpu" else (None,):
            kernel = TritonBackend(capability and default_tiles(capability))
            result = kernel.attend(Problem(spread[:, :, -9:], spread, spread, sabi, (128, 128), 0.125))
            assert_matches(result, exact_attention(x[:, :, -9:], x[:, :, 896:], x[:, :, 896:]))

    @pytest.mark.parametrize("scale", [-0.1, 0.0])
    def test_scale_that_is_not_positive(self, scale):
        q, k, v = self.qkv(20, 150, 64)
        sabi = torch.tensor([1, 0], dtype=torch.uint16).expand(1, 2, 1, 2).contiguous()
        result = block_sparse_attention(*(x.to(self.device) for x in (q, k, v, sabi)), scale=scale, backend="triton")
        assert_matches(result, exact_attention(q, k, v, scale=scale))

    def test_whole_method_equals_the_reference_back_end(self):
        q, k, v = (x.to(self.device) for x in self.qkv(5 * 9 * 13 + 7, 5 * 9 * 13 + 7, 64))
        settings = {"grid": (5, 9, 13), "sparsity": 0.6, "order": "content", "tail": 32, "block_shape": (128, 128)}
        outs = [sparse_attention(q, k, v, backend=name, **settings) for name in ("triton", "reference")]
        assert relative_error(*outs) < (1e-5 if self.dtype == torch.float32 else 1e-2)


if INTERPRETING:

    class TestInterpreted(TritonCases):
        @pytest.fixture(params=[80, 89, 90], ids=["pointers", "narrow pointers", "descriptors"])
        def kernel(self, request):
            return TritonBackend(default_tiles(request.param))

        def test_fp16(self, kernel):
            self.check(kernel, *self.qkv(130, 300, dtype=torch.float16))

        def test_through_the_processor(self):
            from sparsevid import enable
            from tests.support.models import SMALL, hunyuan

            toy, outs = hunyuan(), []
            for backend in ("cpu", "triton"):
                stats = enable(toy.model, backend=backend, order="tiles", **SMALL).stats
                outs.append(toy())
            assert stats.backend == "triton"
            torch.testing.assert_close(*outs, atol=1e-5, rtol=1e-4)

else:

    def test_in_the_interpreter():
        """Triton reads the variable as it is imported, so these tests need a process of their own."""
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestInterpreted"]
        result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
class TestOnGpu(TritonCases):
    device = "cuda"
    dtype = torch.bfloat16

    @pytest.fixture
    def kernel(self):
        return TritonBackend()

    def test_fp16(self, kernel):
        self.check(kernel, *self.qkv(1000, 3000, dtype=torch.float16))

    @pytest.mark.parametrize("order", ["tiles", "content"])
    def test_the_method_never_waits_for_the_device(self, order):
        q, k, v = (x.cuda() for x in self.qkv(8199, 8199))
        first = sparse_attention(q, k, v, grid=(8, 32, 32), sparsity=0.5, order=order)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = sparse_attention(q, k, v, grid=(8, 32, 32), sparsity=0.5, order=order)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first, second)


def compile_for(kernel, arguments, capability):
    """With the specialisation that a launch on HunyuanVideo-like tensors would get."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    options = {name: arguments.pop(name) for name in ("num_warps", "num_stages", "enable_fp_fusion")}
    constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr or arguments[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if signature[name].startswith("*") or name[:2] in ("q_", "k_", "v_")
    }
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options)


@pytest.mark.skipif(INTERPRETING, reason="the interpreter does not compile")
@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (96, torch.bfloat16), (64, torch.float16)])
@pytest.mark.parametrize("job", ["attention", "scores"])
def test_compiles_within_shared_memory_and_without_spills(job, capability, dim, dtype, tmp_path, monkeypatch):
    from sparsevid.ops.triton_kernel import block_sparse_kernel
    from sparsevid.ops.triton_scores import squared_attention_kernel

    monkeypatch.setattr("sparsevid.ops.triton.estimate_dtype", lambda _: torch.bfloat16)  # as on a GPU
    q = torch.zeros(1, 2, 1000, dim, dtype=dtype)
    problem = Problem(q, q, q, torch.zeros(1, 2, 8, 8, dtype=torch.uint16), (128, 128), 0.1, tail=tail_of(q, q, 64))
    if job == "attention":
        compiled = compile_for(block_sparse_kernel, kernel_arguments(problem, default_tiles(capability)), capability)
    else:
        compiled = compile_for(squared_attention_kernel, scoring_arguments(q[0], q[0].float(), 128), capability)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"], text=True
    )
    assert re.search(r"STACK:(\d+)", usage)[1] == "0", usage
    assert compiled.metadata.shared <= SHARED_MEMORY_KB[capability] * 1024
    instructions = {80: ["mma.sync"], 89: ["mma.sync"], 90: ["wgmma", "cp.async.bulk.tensor"], 100: ["tcgen05.mma"]}
    expected = instructions[capability] if job == "attention" else instructions[capability][:1]
    assert all(instruction in compiled.asm["ptx"] for instruction in expected)
