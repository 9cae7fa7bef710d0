import jax
import pytest

from fp8gate.stages.training.attach_jax.checks.compiled import fp8_gemms

HLO = """
%fused (p: f8e4m3fn[32,16], q: f8e5m2[16,32]) -> bf16[32,32] {
  %p = f8e4m3fn[32,16]{1,0} parameter(0)
  %q = f8e5m2[16,32]{1,0} parameter(1)
  %wide.1 = bf16[32,16]{1,0} convert(%p)
  %wide.2 = bf16[16,32]{1,0} convert(%q)
  ROOT %result = LINE
}
"""


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("bf16[32,32]{1,0} dot(%p, %q), lhs_contracting_dims={1}", 1),
        ("bf16[32,32]{1,0} dot(%wide.1, %wide.2), lhs_contracting_dims={1}", 0),
        ('(bf16[32,32]{1,0}, s8[64]{0}) custom-call(%p, %q), custom_call_target="__cublas$lt$matmul$f8"', 1),
        ('(bf16[32,32]{1,0}, s8[64]{0}) custom-call(%wide.1, %wide.2), custom_call_target="__cublas$gemm"', 0),
        ('bf16[32,32]{1,0} custom-call(%p, %q), custom_call_target="something_else"', 0),
    ],
)
def test_only_products_of_fp8_operands_count(line, count):
    assert fp8_gemms(HLO.replace("LINE", line)) == count


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "status"), [("OCP", "pass"), ("FNUZ", "warn")])
def test_hopper_runs_ocp_and_emulates_fnuz(kit, op, status):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    report = kit.judged(kit.Model(getattr(kit, op), getattr(kit, op)))
    kit.expect(report, "pass")
    assert [each.status for each in report.findings if each.check == "hardware"] == [status], kit.told(report)
