// platformatic.mjs ADDRESS produce COUNT | consume | admin. It prints a line for each outcome.
import { Admin, Consumer, Producer, stringSerializers } from "@platformatic/kafka";

const [address, action, count] = process.argv.slice(2);
const options = { clientId: "test", bootstrapBrokers: [address] };

if (action === "produce") {
  const producer = new Producer({ ...options, serializers: stringSerializers, idempotent: true });
  const messages = Array.from({ length: count }, (_, n) => ({ topic: "t", value: `${n}` }));
  await producer.send({ messages });
  await producer.close();
} else if (action === "admin") {
  const admin = new Admin(options);
  const [made] = await admin.createTopics({ topics: ["made"], partitions: 2, replicas: 1 });
  console.log(`${made.partitions} ${[...(await admin.listGroups()).keys()]}`);
  await admin.deleteTopics({ topics: ["made"] });
  await admin.close();
} else {
  const consumer = new Consumer({ ...options, groupId: "g" });
  const stream = await consumer.consume({ topics: ["t"], mode: "earliest" });
  stream.on("data", (message) => console.log(`${message.offset} ${message.value}`));
  process.stdin.on("end", () => consumer.close(true)).resume();
}
