// The list of workers.

import { bytes, copy, count, divide, fill, find, percent } from "./show.js";

const ROLES = ["prefill", "decode", "mixed"];

export function showWorkers(summary) {
  const list = find("#workers");
  const workers = summary.workers.toSorted((a, b) => ROLES.indexOf(a.status.role) - ROLES.indexOf(b.status.role));
  while (list.children.length > workers.length) list.lastElementChild.remove();
  workers.forEach((worker, index) => describe(list.children[index] ?? list.appendChild(copy("#worker")), worker));
  fill(document, { "#requests": `${count(summary.active_requests)} open, ${count(summary.queued_requests)} queued` });
}

function describe(row, { info, status }) {
  const [used, cached, total] = [status.blocks_in_use, status.blocks_cached, info.blocks_total];
  row.className = status.role;
  divide(find(".bar", row), { used, cached, free: total - used - cached });
  fill(row, {
    ".role": status.draining ? `${status.role}, draining` : status.role,
    ".id": info.id,
    ".host": info.host,
    ".running": count(status.running),
    ".waiting": count(status.waiting),
    ".sent": bytes(status.kv_bytes_sent),
    ".received": bytes(status.kv_bytes_received),
    ".pool": `${count(total)} blocks: ${percent(used / total)} in use, ${percent(cached / total)} cached`,
  });
}
