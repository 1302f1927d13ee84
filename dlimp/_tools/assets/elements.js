// Makes and finds elements. Children that are strings become text, never markup.

const byId = (id) => document.getElementById(id);
const jpegUrl = (base64) => `data:image/jpeg;base64,${base64}`;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
