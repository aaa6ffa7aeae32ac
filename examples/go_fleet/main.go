// A Go service that hands one job to a Python worker, and hears back. See docs/go-fleet.md.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/hibiken/asynq"
)

type Classify struct {
	ReviewID int
	Text     string
}

type Classified struct {
	ReviewID int    `json:"review_id"`
	Mood     string `json:"mood"`
}

func ask(client *asynq.Client, request Classify) error {
	payload, _ := json.Marshal(request)
	task := asynq.NewTask("review:classify", payload)
	_, err := client.Enqueue(task, asynq.Queue("python"), asynq.Unique(time.Hour))
	return err
}

func main() {
	redis, err := asynq.ParseRedisURI(os.Getenv("SOLOQ_URL"))
	if err != nil {
		log.Fatal("set SOLOQ_URL to a Redis URL: ", err)
	}
	err = ask(asynq.NewClient(redis), Classify{ReviewID: 7, Text: "A great kettle"})
	if err != nil && !errors.Is(err, asynq.ErrDuplicateTask) {
		log.Fatal(err)
	}

	answers := make(chan Classified, 1)
	mux := asynq.NewServeMux()
	mux.HandleFunc("review:classified", func(_ context.Context, task *asynq.Task) error {
		var answer Classified
		if err := json.Unmarshal(task.Payload(), &answer); err != nil {
			return err
		}
		answers <- answer
		return nil
	})
	server := asynq.NewServer(redis, asynq.Config{LogLevel: asynq.WarnLevel, TaskCheckInterval: 100 * time.Millisecond})
	if err := server.Start(mux); err != nil {
		log.Fatal(err)
	}
	defer server.Shutdown()
	answer := <-answers
	fmt.Printf("review %d is %s\n", answer.ReviewID, answer.Mood)
}
