// Uploads a voice and streams speech, with only a NATS and a msgpack library.
//   npm install nats @msgpack/msgpack
//   node voice.mjs sample.wav hello.pcm
import { appendFile, readFile, writeFile } from "node:fs/promises";
import { decode, encode } from "@msgpack/msgpack";
import { connect, createInbox } from "nats";

const PART_BYTES = 500_000;
const [sample, output] = process.argv.slice(2);
const nats = await connect({ servers: process.env.OMNIBUS_NATS ?? "nats://127.0.0.1:4222" });

async function* call(subject, request) {
  const packed = encode({ ...request, window: 4 });
  const inbox = createInbox();
  const replies = nats.subscribe(inbox);
  const silence = setTimeout(() => replies.unsubscribe(), 3000);
  nats.publish(subject, packed.length > PART_BYTES ? encode({ parts: true, window: 4 }) : packed, { reply: inbox });
  try {
    let expected = 0;
    for await (const message of replies) {
      silence.refresh();
      if (!message.data.length) throw new Error(`No worker serves ${subject}.`);
      const frame = decode(message.data);
      if (frame.type === "wait") continue;
      if (frame.seq !== expected++) throw new Error("A frame was lost.");
      if (frame.type === "error") throw new Error(frame.message);
      if (frame.type === "ready") {
        for (let seq = 0; seq * PART_BYTES < packed.length; seq++) {
          const end = (seq + 1) * PART_BYTES;
          const data = packed.subarray(end - PART_BYTES, end);
          message.respond(encode({ type: "part", seq, data, last: end >= packed.length }));
        }
      } else yield frame;
      if (frame.type === "end") return;
      message.respond(encode({ type: "credit", seq: frame.seq }));
    }
    throw new Error("The worker stopped answering.");
  } finally {
    clearTimeout(silence);
    replies.unsubscribe();
  }
}

const upload = { name: "From Node", consent: "my own voice", audio_sample: await readFile(sample) };
for await (const { result } of call("omnibus.run.voices.add", upload)) {
  console.log(`Stored ${result.name}: ${result.file_size} bytes of ${result.mime_type}.`);
}

// Piper cannot clone, so it speaks in its own voice. For a model that clones, add voice: "From Node".
await writeFile(output, "");
for await (const frame of call("omnibus.run.tts.piper", { input: "Hello from Node.", dtype: "int16" })) {
  if (frame.type === "audio") await appendFile(output, frame.samples.data);
}
await nats.drain();
