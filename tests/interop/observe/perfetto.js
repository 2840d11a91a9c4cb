// Runs the trace processor of the Perfetto UI in the current folder, with RPCs on stdin and stdout.
const fs = require("fs");
const vm = require("vm");

// It refuses to run in Node, so it gets a context that looks like a web worker.
const worker = {
  WorkerGlobalScope: {},
  self: { location: { href: "" } },
  console: new console.Console(process.stderr),
  XMLHttpRequest: class {
    open(_method, file) {
      this.response = fs.readFileSync(file);
    }
    send() {}
  },
  Uint8Array,
  TextDecoder,
  crypto: require("crypto").webcrypto,
  performance,
};
vm.runInNewContext(fs.readFileSync("engine_bundle.js", "utf8"), worker, "engine_bundle.js");

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.self.onmessage({ data: port });
process.stdin.on("data", (data) => port.onmessage({ data }));
