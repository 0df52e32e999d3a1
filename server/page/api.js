// Calls to the router. Paths are relative, so the page also works under a proxy's prefix.

const KEY = "splitserve-key";

export const apiKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const credentials = apiKey.get() ? { authorization: `Bearer ${apiKey.get()}` } : {};
  const response = await fetch(path, { ...options, cache: "no-store", headers: { ...options.headers, ...credentials } });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(10_000) })).json();
}

/** Yields each delta of a chat completion. */
export async function* streamChat(fields, requestId, signal) {
  const headers = { "content-type": "application/json", "x-request-id": requestId };
  const body = JSON.stringify({ ...fields, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (partial + read.value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk.choices[0].delta;
    }
  }
}
