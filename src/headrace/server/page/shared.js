export const $ = (id) => document.getElementById(id);

// Strings among the children become text nodes. Nothing on this page is ever parsed as HTML.
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// A fetch that sends the key, asks for one when the server wants it, and throws the server's own message.
export async function call(path, options = {}) {
  const headers = { "content-type": "application/json", "x-api-key": $("key").value.trim() };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}
