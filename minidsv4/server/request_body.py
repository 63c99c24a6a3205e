"""Parses and validates the body of a POST request."""

import codecs

from minidsv4.errors import validate_request
from minidsv4.server.bounded_json import parse_json
from minidsv4.server.protocol import ApiRequest, GenerationRequest, ValidationContext
from minidsv4.server.served_model import ServedModel


def parse_body(body: bytes, request_class: type[ApiRequest], model: ServedModel) -> ApiRequest:
    """Validate a body, and fill in the model's sampling defaults."""
    content = parse_json(body.removeprefix(codecs.BOM_UTF8), request_class.max_values)
    request = validate_request(request_class, content, ValidationContext(model.strict_requests))
    if request.model:
        model.check_name(request.model)
    if isinstance(request, GenerationRequest):
        unset = model.sampling_defaults.keys() - request.model_fields_set
        return request.model_copy(update={name: model.sampling_defaults[name] for name in unset})
    return request
