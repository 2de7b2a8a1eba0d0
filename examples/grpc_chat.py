"""A streamed chat answer, and then a structured one, over gRPC.

pip install grpcio grpcio-tools
python examples/grpc_chat.py [127.0.0.1:50051]
"""

import json
import sys
from pathlib import Path

import grpc

# Compiled on import. An application would generate them once: see buf.gen.yaml.
sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
messages, services = grpc.protos_and_services("nibble/v1/inference.proto")

with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as channel:
    inference = services.InferenceStub(channel)
    request = messages.GenerateRequest(
        chat={"messages": [{"role": "user", "content": "What is the capital of France?"}]},
        temperature=0,
        max_tokens=64,
    )
    for delta in inference.GenerateStream(request):
        print(delta.text, end="", flush=True)
    print()

    city = {"type": "string", "maxLength": 20}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    request.output_format.json_schema = json.dumps(schema)
    print(json.loads(inference.Generate(request).text))
