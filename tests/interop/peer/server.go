package main

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hibiken/asynq"
)

type serverSpec struct {
	Queues       map[string]int
	Strict       bool
	Concurrency  int
	Handlers     map[string]string
	RetryDelay   seconds `json:"retry_delay"`
	Aggregate    string
	GroupGrace   seconds `json:"group_grace"`
	GroupMaxSize int     `json:"group_max_size"`
}

type run struct {
	ID, Queue, Type   string
	Payload           []byte
	Headers           map[string]string
	Retried, MaxRetry int
	Deadline          time.Time
}

type server struct {
	*asynq.Server
	spec     serverSpec
	released chan struct{}
	mutex    sync.Mutex
	runs     []run
}

func serve(redis asynq.RedisConnOpt, spec serverSpec) (*server, error) {
	const often = 20 * time.Millisecond
	config := asynq.Config{
		Queues:                   spec.Queues,
		StrictPriority:           spec.Strict,
		Concurrency:              spec.Concurrency,
		TaskCheckInterval:        often,
		DelayedTaskCheckInterval: often,
		JanitorInterval:          5 * often,
		ShutdownTimeout:          5 * often,
		GroupGracePeriod:         spec.GroupGrace.duration(),
		GroupMaxSize:             spec.GroupMaxSize,
		LogLevel:                 asynq.WarnLevel,
		RetryDelayFunc:           func(int, error, *asynq.Task) time.Duration { return spec.RetryDelay.duration() },
	}
	if spec.Aggregate != "" {
		config.GroupAggregator = asynq.GroupAggregatorFunc(func(_ string, tasks []*asynq.Task) *asynq.Task {
			var payloads [][]byte
			for _, task := range tasks {
				payloads = append(payloads, task.Payload())
			}
			return asynq.NewTask(spec.Aggregate, bytes.Join(payloads, []byte(",")))
		})
	}
	s := &server{Server: asynq.NewServer(redis, config), spec: spec, released: make(chan struct{})}
	return s, s.Start(s)
}

func (s *server) runsSoFar() []run {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return append([]run{}, s.runs...)
}

func (s *server) record(ctx context.Context, task *asynq.Task) {
	r := run{Type: task.Type(), Payload: task.Payload(), Headers: task.Headers()}
	r.ID, _ = asynq.GetTaskID(ctx)
	r.Queue, _ = asynq.GetQueueName(ctx)
	r.Retried, _ = asynq.GetRetryCount(ctx)
	r.MaxRetry, _ = asynq.GetMaxRetry(ctx)
	r.Deadline, _ = ctx.Deadline()
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.runs = append(s.runs, r)
}

func (s *server) ProcessTask(ctx context.Context, task *asynq.Task) error {
	s.record(ctx, task)
	switch behaviour := s.spec.Handlers[task.Type()]; behaviour {
	case "", "succeed":
		return nil
	case "echo":
		_, err := task.ResultWriter().Write(task.Payload())
		return err
	case "fail":
		return errors.New("failed in Go")
	case "skip":
		return asynq.SkipRetry
	case "revoke":
		return asynq.RevokeTask
	case "hang":
		select {
		case <-s.released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	default:
		panic("unknown behaviour " + behaviour)
	}
}
