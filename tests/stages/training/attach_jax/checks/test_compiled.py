import jax
import pytest

from fp8gate.stages.training.attach_jax.checks.compiled import KEEP_CASTS, fp8_gemms, hardware_outcome
from fp8gate.stages.training.attach_jax.program.survey import Survey
from fp8gate.stages.training.attach_jax.tracing import StepArguments, trace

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


@pytest.mark.parametrize(
    ("op", "flags", "status"), [("OCP", "", "warn"), ("FNUZ", "", "inconclusive"), ("FNUZ", KEEP_CASTS, "warn")]
)
def test_widened_gemms_are_emulated_unless_their_casts_may_be_gone(kit, op, flags, status):
    model = kit.Model(getattr(kit, op), getattr(kit, op))
    traced = trace(kit.step_of(model), StepArguments((kit.variables_of(model), kit.batch_of(0)), {}))
    gemms, real = Survey(traced.jaxpr, traced.inputs, traced.outputs).gemms, "bf16[32,32]{1,0} dot(%p, %q)"
    assert hardware_outcome(HLO.replace("LINE", real) * 4, gemms, flags)[0] == status
    assert hardware_outcome(HLO.replace("LINE", real) * 5, gemms, flags)[0] == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "status"), [("OCP", "pass"), ("FNUZ", "inconclusive")])
def test_hopper_runs_ocp_and_has_no_fnuz(kit, op, status):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    report = kit.judged(kit.Model(getattr(kit, op), getattr(kit, op)))
    kit.expect(report, status)
    assert [each.status for each in report.findings if each.check == "hardware"] == [status], kit.told(report)
