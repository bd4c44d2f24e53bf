// sarama ADDRESS VERSION produce COUNT | consume | admin. It prints a line for each outcome.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/IBM/sarama"
)

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }
func (printer) ConsumeClaim(s sarama.ConsumerGroupSession, c sarama.ConsumerGroupClaim) error {
	for message := range c.Messages() {
		fmt.Println(message.Offset, string(message.Value))
		s.MarkMessage(message, "sarama's")
	}
	return nil
}

func check(err error) {
	if err != nil {
		fmt.Println("error", err)
		os.Exit(1)
	}
}

func main() {
	address, config := os.Args[1:2], sarama.NewConfig()
	if os.Args[2] != "default" {
		version, err := sarama.ParseKafkaVersion(os.Args[2])
		check(err)
		config.Version = version
	}
	config.Producer.Return.Successes = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	switch os.Args[3] {
	case "produce":
		producer, err := sarama.NewSyncProducer(address, config)
		check(err)
		count, _ := strconv.Atoi(os.Args[4])
		for n := 0; n < count; n++ {
			value := sarama.StringEncoder(strconv.Itoa(n))
			_, offset, err := producer.SendMessage(&sarama.ProducerMessage{Topic: "t", Value: value})
			check(err)
			fmt.Println(offset)
		}
		check(producer.Close())
	case "consume":
		group, err := sarama.NewConsumerGroup(address, "g", config)
		check(err)
		running, stop := context.WithCancel(context.Background())
		go func() { io.ReadAll(os.Stdin); stop() }()
		for running.Err() == nil {
			check(group.Consume(running, []string{"t"}, printer{}))
		}
		check(group.Close())
	case "admin":
		admin, err := sarama.NewClusterAdmin(address, config)
		check(err)
		detail := &sarama.TopicDetail{NumPartitions: 2, ReplicationFactor: 1}
		check(admin.CreateTopic("made", detail, false))
		check(admin.DeleteRecords("t", map[int32]int64{0: 2}))
		topics, err := admin.ListTopics()
		check(err)
		groups, err := admin.DescribeConsumerGroups([]string{"g"})
		check(err)
		offsets, err := admin.ListConsumerGroupOffsets("g", map[string][]int32{"t": {0}})
		check(err)
		block := offsets.GetBlock("t", 0)
		fmt.Println(topics["made"].NumPartitions, groups[0].State, block.Offset, block.Metadata)
		check(admin.DeleteTopic("made"))
	}
}
