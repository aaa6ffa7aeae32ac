// BullMQ as a contender: `main.js work` serves a job's tasks and `main.js produce` enqueues them.
// It mirrors workload.py, produce.py and flows.py, and shares the ledger that ../../job.py describes.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { FlowProducer, Queue, Worker } = require("bullmq");

const DIGITS = 8, ENTRY_BYTES = 8 + 8 + 1, GAP_MS = 5, SETTLE_MS = 200, FLUSH_MS = 20, CHAIN = 5;
const JOBS_IN_A_CALL = 1000, FLOWS_IN_A_CALL = 100;
const QUEUE = "bench";

const job = JSON.parse(process.env.BENCH_JOB);
const { hostname: host, port } = new URL(job.url);
const connection = { host, port: Number(port) };
const ledger = fs.openSync(`${job.folder}/ledger`, "r+");
const tasks = fs.fstatSync(ledger).size / ENTRY_BYTES;

const range = (start, length) => Array.from({ length }, (_, n) => start + n);
const textOf = (number) => String(number).padStart(DIGITS, "0");

// Date.now() has whole milliseconds. The moment at which it ticks sets a finer clock to the same time.
for (const before = Date.now(); Date.now() === before; );
const origin = Date.now() - performance.now();
const now = () => (origin + performance.now()) / 1000;

function work() {
  // Node cannot map a file, and a write for each task would be a cost that no other contender pays.
  const copy = fs.readFileSync(`${job.folder}/ledger`);
  const ranAt = 8 * tasks, runsAt = 16 * tasks;
  let low = tasks, high = 0;
  setInterval(() => {
    if (low >= high) return;
    fs.writeSync(ledger, copy, ranAt + 8 * low, 8 * (high - low), ranAt + 8 * low);
    fs.writeSync(ledger, copy, runsAt + low, high - low, runsAt + low);
    [low, high] = [tasks, 0];
  }, FLUSH_MS);

  async function handle({ data }) {
    if (job.sleep) await sleep(1000 * job.sleep);
    const number = Number(data.text.slice(0, DIGITS));
    copy.writeDoubleLE(now(), ranAt + 8 * number);
    copy[runsAt + number]++;
    low = Math.min(low, number);
    high = Math.max(high, number + 1);
  }
  new Worker(QUEUE, handle, { connection, concurrency: job.concurrency }).on("error", console.error);
}

const opts = { removeOnComplete: true };

function plainTasks() {
  const queue = new Queue(QUEUE, { connection });
  const padding = "x".repeat(job.size - DIGITS - '{"text":""}'.length);
  const data = (number) => ({ text: textOf(number) + padding });
  return {
    client: queue,
    batch: JOBS_IN_A_CALL,
    one: (number) => queue.add(QUEUE, data(number), opts),
    many: (numbers) => queue.addBulk(numbers.map((number) => ({ name: QUEUE, data: data(number), opts }))),
  };
}

function flows() {
  const producer = new FlowProducer({ connection });
  const step = (number, children) => ({ name: QUEUE, queueName: QUEUE, data: { text: textOf(number) }, opts, children });
  // A parent runs after its children, so a chain is nested with its first step innermost.
  const flow = (number) =>
    job.extras.fan_out && number === job.extras.warm_up
      ? step(CHAIN * number + job.extras.fan_out, range(CHAIN * number, job.extras.fan_out).map((member) => step(member)))
      : range(CHAIN * number, CHAIN).reduce((earlier, next) => step(next, earlier && [earlier]), undefined);
  return {
    client: producer,
    batch: FLOWS_IN_A_CALL,
    one: (number) => producer.add(flow(number)),
    many: (numbers) => producer.addBulk(numbers.map(flow)),
  };
}

async function produce() {
  const { client, batch, one, many } = job.extras.warm_up ? flows() : plainTasks();
  const stamp = (number) => fs.writeSync(ledger, Float64Array.of(now()), 0, 8, 8 * number);
  const modes = {
    async one_by_one(numbers) {
      for (const number of numbers) await one(number);
    },
    concurrent: (numbers) =>
      Promise.all(range(0, job.producers).map((n) => modes.one_by_one(numbers.filter((_, i) => i % job.producers === n)))),
    async bulk(numbers) {
      for (let at = 0; at < numbers.length; at += batch) await many(numbers.slice(at, at + batch));
    },
    async paced(numbers) {
      for (const number of numbers) {
        await sleep(1000 * job.extras.gap || GAP_MS);
        stamp(number);
        await one(number);
      }
    },
  };
  await client.waitUntilReady();
  const numbers = range(job.first, job.count), warmUp = job.extras.warm_up ?? Math.floor(job.count / 10);
  if (job.extras.warm_up) {
    await modes.bulk(numbers.slice(0, warmUp));
    const runs = Buffer.alloc(CHAIN * warmUp);
    while (fs.readSync(ledger, runs, 0, runs.length, 16 * tasks) && runs.includes(0)) await sleep(GAP_MS);
    await sleep(SETTLE_MS);
    stamp(warmUp);
  } else {
    await modes[job.mode](numbers.slice(0, warmUp));
  }
  const start = now();
  await modes[job.mode](numbers.slice(warmUp));
  console.log((job.count - warmUp) / (now() - start));
  await client.close();
}

({ work, produce })[process.argv[2]]();
