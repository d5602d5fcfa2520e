"""Any OpenCL device, with the arithmetic of a phone's GPU at the worst that OpenCL allows.

It has no float64 and no fused multiply-add. It divides by a reciprocal, and both that and a square root are moved by
an ulp or two. Whatever the real device offers, the kernels' source is changed so that it cannot be used.
"""

import re

import pytest

from tensorkiln.compiler.backends.gpu import OpenClBackend

_LIMITS = """
#undef cl_khr_fp64
#undef TK_HAS_FMA
#undef TK_HAS_EXACT_DIVISION
static inline float phone_moved(float x, int ulps) {
  return isnormal(x) && fabs(x) < 1e38f ? as_float(as_int(x) + (as_int(x) & 2 ? ulps : -ulps)) : x;
}
static inline float phone_quotient(float a, float b) { return a * phone_moved(1.0f / b, 1); }
static inline float phone_root(float x) { return phone_moved(sqrt(x), 2); }
#undef sqrt
#undef mad
#undef fma
#define sqrt(x) phone_root(x)
#define mad(a, b, c) ((a) * (b) + (c))
#define fma there_is_no_fma
#define double there_is_no_double
"""
_FLOAT_DIVISION = re.compile(r"(\bfloat \w+ = )([^\s,;]+) / ([^\s,;]+)")


def _by_reciprocals(source):
    return _FLOAT_DIVISION.sub(r"\1phone_quotient(\2, \3)", source)


@pytest.fixture(autouse=True)
def phone_arithmetic(request, monkeypatch):
    """Every OpenCL library that a test compiles in this process gets it, unless the test is marked `native_opencl`."""
    codes = OpenClBackend.codes

    def codes_for_a_phone(backend, prelude, functions, progress):
        prelude = _LIMITS + _by_reciprocals(prelude).replace("#define double ", "#undef double\n#define double ")
        return codes(backend, prelude, [*map(_by_reciprocals, functions)], progress)

    if not request.node.get_closest_marker("native_opencl"):
        monkeypatch.setattr(OpenClBackend, "codes", codes_for_a_phone)
