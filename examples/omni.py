"""Asks an omni model for speech and an image, and saves both: python omni.py PROMPT [URL]"""

import base64
import sys
from pathlib import Path

from openai import OpenAI

prompt, url = [*sys.argv[1:], "http://127.0.0.1:8000"][:2]
reply = OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.with_raw_response.create(
    model="",  # An empty name selects the stack's default model.
    messages=[{"role": "user", "content": prompt}],
    extra_body={"modalities": ["text", "audio", "image"]},
)
message = reply.http_response.json()["choices"][0]["message"]

if "audio" in message:
    Path("speech.wav").write_bytes(base64.b64decode(message["audio"]["data"]))
# With an image, the content is a list of parts.
content = message["content"]
for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
    if part["type"] == "text":
        print(part["text"])
    else:
        Path("picture.png").write_bytes(base64.b64decode(part["image_url"]["url"].partition(",")[2]))
