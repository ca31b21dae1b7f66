"""The public interface, as lines of text. A later release may add lines, and may lose none."""

import argparse
import inspect
from unittest import mock

from google.protobuf import descriptor_pb2

import jax_engine
from jax_engine import client, lm_eval

_PROTOCOLS = {"__init__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__aiter__"}


def python_lines(*results):
    """`results` are instances of the classes that are returned, and not exported."""
    for module in (jax_engine, client, lm_eval):
        for name in module.__all__:
            yield from _lines(f"{module.__name__}.{name}", getattr(module, name))
    for result in results:
        yield from (f"{type(result).__name__}.{name}" for name in dir(result) if name[0] != "_")


def _lines(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _signature_lines(name, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:])
    elif inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("jax_engine")]
        fields = {field for base in own for field in inspect.get_annotations(base)}
        for member in fields.union(*map(vars, own)):
            if member[0] != "_" or member in _PROTOCOLS:
                yield from _lines(f"{name}.{member}", getattr(value, member, None))


def _signature_lines(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind == each.VAR_POSITIONAL else '**'})"
            continue
        has_default = each.default is not each.empty
        is_plain = isinstance(each.default, str | int | float | tuple | None)
        default = f"={each.default!r}" if is_plain else "=..." * has_default
        yield f"{name}({each.name}{default})" + f" at {place}" * (each.kind != each.KEYWORD_ONLY)


def flag_lines(parse):
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, _: parser):
        [commands] = parse([])._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"jax-engine {command} {flag}"


def route_lines(schema):
    """From the server's OpenAPI schema."""
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                model = schema["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
                yield from (f"{method.upper()} {path} {field}" for field in model["properties"])


def proto_lines():
    file = descriptor_pb2.FileDescriptorProto.FromString(client.messages.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for each in service.method:
            stream = "stream " * each.server_streaming
            name = f"{file.package}.{service.name}/{each.name}"
            yield f"rpc {name}({each.input_type}) {stream}{each.output_type}"
    yield from _message_lines(file.package, file.message_type, file.enum_type)


def _message_lines(scope, messages, enums):
    for enum in enums:
        yield from (f"enum {scope}.{enum.name}.{x.name} = {x.number}" for x in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for x in message.field:
            label = "optional" if x.proto3_optional else x.Label.Name(x.label)
            kind = x.type_name or x.Type.Name(x.type)
            yield f"field {name}.{x.name} = {x.number}: {label} {kind}"
        yield from _message_lines(name, message.nested_type, message.enum_type)
