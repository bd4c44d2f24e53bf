// kafkajs.mjs ADDRESS produce COUNT | consume [latest] | reset. It prints a line for each outcome.
import kafkajs from "kafkajs";

const [address, action, count] = process.argv.slice(2);
const kafka = new kafkajs.Kafka({ brokers: [address], logLevel: kafkajs.logLevel.NOTHING });

if (action === "produce") {
  const producer = kafka.producer();
  await producer.connect();
  const messages = Array.from({ length: count }, (_, n) => ({ value: `${n}` }));
  await producer.send({ topic: "t", messages });
  await producer.disconnect();
} else if (action === "reset") {
  const admin = kafka.admin();
  await admin.connect();
  await admin.resetOffsets({ groupId: "g", topic: "t", earliest: true });
  for (const resolveOffsets of [false, true]) {
    const [topic] = await admin.fetchOffsets({ groupId: "g", topics: ["t"], resolveOffsets });
    console.log(topic.partitions.find((each) => each.partition === 0).offset);
  }
  await admin.disconnect();
} else {
  const consumer = kafka.consumer({ groupId: "g" });
  await consumer.connect();
  await consumer.subscribe({ topic: "t", fromBeginning: count !== "latest" });
  await consumer.run({
    eachMessage: async ({ message }) => console.log(`${message.offset} ${message.value}`),
  });
  process.stdin.on("end", () => consumer.disconnect()).resume();
}
