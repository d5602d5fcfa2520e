"""Every translation against the schemas of the installed onnx and ONNX Runtime.

An exporter may write out any attribute at its default, and leave out any optional input. So a newer release of either
package fails here as soon as it gives an operator something that its translation does not know.
"""

from inspect import Parameter

import pytest
from onnx import AttributeProto, defs, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tensorkiln.frontend.onnx.arguments import read_attribute
from tensorkiln.frontend.onnx.contrib import CONTRIB_OPERATORS
from tensorkiln.frontend.onnx.ml import ML_OPERATORS
from tensorkiln.frontend.onnx.operators import OPERATORS, find_operator
from tensorkiln.frontend.onnx.registry import ML_DOMAIN, NEWEST_OPSET, OLDEST_OPSET
from tensorkiln.graph.graph import Value

SCHEMAS = {"onnx": defs.get_all_schemas_with_history(), "onnxruntime": get_all_operator_schema()}
INTENDED = {
    "GridSample-16 has 'linear' for the default of mode, not b'bilinear'",  # Two names for one mode.
    "TfIdfVectorizer-9 needs the optional attribute pool_int64s",  # Its alternative is a pool of strings.
}


def translations(schemas):
    """Each translation with each schema that it serves."""
    versions = {}
    for schema in sorted(schemas, key=lambda schema: schema.since_version):
        versions.setdefault((schema.domain, schema.name), []).append(schema)
    of_other_domains = CONTRIB_OPERATORS | {(ML_DOMAIN, name): each for name, each in ML_OPERATORS.items()}
    for key, operator in of_other_domains.items():
        yield from ((operator, schema) for schema in versions.get(key, []))
    for name, meanings in OPERATORS.items():
        pairs = {}
        for opset in range(max(meanings[0].since, OLDEST_OPSET), NEWEST_OPSET + 1):
            for schema in [each for each in versions.get(("", name), []) if each.since_version <= opset][-1:]:
                operator = find_operator(name, opset)
                pairs[operator.since, schema.since_version] = operator, schema
        yield from (pair for pair in pairs.values() if pair[0].translate)


def default_of(attribute):
    own = getattr(attribute, "default_value", None)
    return AttributeProto.FromString(attribute._default_value) if own is None else own


def attribute_faults(operator, schema):
    for name, attribute in schema.attributes.items():
        if name.endswith(("_string", "_strings")):
            continue  # There are no tensors of strings.
        if name not in operator.parameters:
            yield f"lacks the attribute {name}"
            continue
        own, default = operator.parameters[name].default, default_of(attribute)
        # The schemas for classical models call even a tree's nodes optional.
        if own is Parameter.empty and not attribute.required and schema.domain != ML_DOMAIN:
            yield f"needs the optional attribute {name}"
        elif default.type:
            given = read_attribute(operator, name, default, None, None)
            # A list that is left out is worked out from the other attributes.
            if own is not None and own != () and given != (pytest.approx(own) if isinstance(own, float) else own):
                yield f"has {own!r} for the default of {name}, not {helper.get_attribute_value(default)!r}"


def may_be_left_out(parameter):
    return parameter.default is not Parameter.empty or parameter.annotation == Value | None


def input_faults(operator, schema):
    parameters = [each for each in operator.parameters.values() if each.kind is not Parameter.KEYWORD_ONLY]
    for number, port in enumerate(schema.inputs):
        if number >= len(parameters):
            yield f"lacks the input {port.name}"
        elif parameters[number].kind is Parameter.VAR_POSITIONAL:
            return
        elif port.option.name == "Optional" and not may_be_left_out(parameters[number]):
            yield f"needs the optional input {port.name}"


@pytest.mark.parametrize("faults", [attribute_faults, input_faults])
@pytest.mark.parametrize("package", SCHEMAS)
def test_translations_know_all_that_the_schemas_have(package, faults):
    pairs = list(translations(SCHEMAS[package]))
    assert len(pairs) > len(OPERATORS)
    found = {f"{s.name}-{s.since_version} {fault}" for operator, s in pairs for fault in faults(operator, s)}
    assert sorted(found - INTENDED) == []


def test_onnx_runtime_has_a_schema_for_each_of_its_operators():
    assert CONTRIB_OPERATORS.keys() <= {(schema.domain, schema.name) for schema in SCHEMAS["onnxruntime"]}
