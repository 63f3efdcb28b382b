// Calls to the gateway. Paths are relative, so the page works under a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status, param) {
    super(message);
    Object.assign(this, { status, param });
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
  const { error } = await response.json().catch(() => ({})); // A proxy's refusal is not JSON.
  const fallback = response.status === 413 ? "This is too large for the server." : `The server answered ${response.status}.`;
  throw new ApiError(error?.message ?? fallback, response.status, error?.param);
}

async function* readChunks(stream) {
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
      if (data.error) throw new ApiError(data.error.message, null, data.error.param);
      yield data;
    }
  }
}

/** A plain loop is many times faster than `Uint8Array.from`, and speech waits for this. */
export function fromBase64(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = letters.charCodeAt(index);
  return bytes;
}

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
