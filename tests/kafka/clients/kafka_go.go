// kafka-go ADDRESS produce COUNT | consume. It prints a line for each outcome.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/segmentio/kafka-go"
)

func check(err error) {
	if err != nil {
		fmt.Println("error", err)
		os.Exit(1)
	}
}

func main() {
	running, stop := context.WithCancel(context.Background())
	if os.Args[2] == "produce" {
		writer := kafka.Writer{Addr: kafka.TCP(os.Args[1]), Topic: "t", RequiredAcks: kafka.RequireAll}
		count, _ := strconv.Atoi(os.Args[3])
		messages := make([]kafka.Message, count)
		for n := range messages {
			messages[n].Value = []byte(strconv.Itoa(n))
		}
		check(writer.WriteMessages(running, messages...))
		check(writer.Close())
		return
	}
	go func() { io.ReadAll(os.Stdin); stop() }()
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: os.Args[1:2], GroupID: "g", Topic: "t"})
	for {
		message, err := reader.ReadMessage(running)
		if running.Err() != nil {
			return
		}
		check(err)
		fmt.Println(message.Offset, string(message.Value))
	}
}
