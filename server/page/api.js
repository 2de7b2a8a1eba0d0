// The page's calls to the server's OpenAI routes.

// An error that the server reported. `status` is the HTTP status, or 0 inside a stream.
export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  if (/[^!-~]/.test(key)) throw new ServerError("an API key is ASCII, without spaces", 401);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  // A proxy's error may not be JSON.
  const body = await response.json().catch(() => null);
  throw new ServerError(body?.error?.message ?? `HTTP status ${response.status}`, response.status);
}

// Returns the names of the model and its adapters.
export async function listModels(key) {
  const list = await (await call("v1/models", key)).json();
  return list.data.map((model) => model.id);
}

// Yields each chunk of a chat completion. It throws unless the stream reaches its end.
export async function* streamChat(request, key, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options: options });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ServerError("the connection closed before the answer ended");
}
