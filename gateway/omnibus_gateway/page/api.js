// Calls to the gateway. Paths are relative, so the page works under a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { json, ...options } = {}) {
  const headers = {};
  if (sessionStorage.apiKey) headers.Authorization = `Bearer ${sessionStorage.apiKey}`;
  if (json) {
    options.body = JSON.stringify(json);
    headers["Content-Type"] = "application/json";
  }
  const response = await fetch(path, { method: options.body ? "POST" : "GET", headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function* readChunks(stream) {
  const reader = stream.getReader();
  for (let next; !(next = await reader.read()).done; ) yield next.value;
}

/** Yields the data of each server-sent event, and throws if an event holds an error. */
export async function* readEvents(response) {
  let rest = "";
  for await (const text of readChunks(response.body.pipeThrough(new TextDecoderStream()))) {
    const lines = text.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new ApiError(data.error.message);
      yield data;
    }
  }
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
export const toBase64 = (bytes) => btoa(String.fromCharCode(...bytes));

/** Opens a realtime session. A proxy may log a subprotocol, so this sends a client secret and not the key. */
export async function openRealtime(model, signal) {
  const protocols = ["realtime"];
  if (sessionStorage.apiKey) {
    const json = { expires_after: { anchor: "created_at", seconds: 60 } };
    const secret = await (await call("v1/realtime/client_secrets", { json, signal })).json();
    protocols.push(`openai-insecure-api-key.${secret.value}`);
  }
  signal.throwIfAborted();
  const url = new URL(`v1/realtime?${new URLSearchParams({ model })}`, location);
  const socket = new WebSocket(url.href.replace("http", "ws"), protocols);
  signal.addEventListener("abort", () => socket.close());
  return socket;
}
