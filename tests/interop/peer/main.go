// A Go Asynq producer, server, scheduler and inspector, driven by JSON lines: see ../go.py.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hibiken/asynq"
)

type peer struct {
	redis     asynq.RedisConnOpt
	client    *asynq.Client
	inspector *asynq.Inspector
	server    *server
	scheduler *asynq.Scheduler
}

type request struct {
	Op      string
	Task    taskSpec
	Entries []struct {
		Spec string
		Task taskSpec
	}
	Server  serverSpec
	Inspect inspectSpec
}

// A JSON null for Payload is Go's nil payload, and "" its empty one.
type taskSpec struct {
	Type    string
	Payload []byte
	Headers map[string]string
	Options struct {
		Queue     *string
		TaskID    *string `json:"task_id"`
		Group     *string
		MaxRetry  *int `json:"max_retry"`
		Timeout   *seconds
		Unique    *seconds
		Delay     *seconds
		Retention *seconds
		At        *time.Time
		Deadline  *time.Time
	}
}

type seconds float64

func (s seconds) duration() time.Duration { return time.Duration(float64(s) * float64(time.Second)) }

func (spec taskSpec) task() *asynq.Task {
	return asynq.NewTaskWithHeaders(spec.Type, spec.Payload, spec.Headers)
}

func with[T any](options []asynq.Option, value *T, option func(T) asynq.Option) []asynq.Option {
	if value == nil {
		return options
	}
	return append(options, option(*value))
}

func lasting(option func(time.Duration) asynq.Option) func(seconds) asynq.Option {
	return func(s seconds) asynq.Option { return option(s.duration()) }
}

func (spec taskSpec) options() (options []asynq.Option) {
	given := spec.Options
	options = with(options, given.Queue, asynq.Queue)
	options = with(options, given.TaskID, asynq.TaskID)
	options = with(options, given.Group, asynq.Group)
	options = with(options, given.MaxRetry, asynq.MaxRetry)
	options = with(options, given.Timeout, lasting(asynq.Timeout))
	options = with(options, given.Unique, lasting(asynq.Unique))
	options = with(options, given.Delay, lasting(asynq.ProcessIn))
	options = with(options, given.Retention, lasting(asynq.Retention))
	options = with(options, given.At, asynq.ProcessAt)
	return with(options, given.Deadline, asynq.Deadline)
}

func (p *peer) schedule(r request) ([]string, error) {
	p.scheduler = asynq.NewScheduler(p.redis, &asynq.SchedulerOpts{
		HeartbeatInterval: 50 * time.Millisecond,
		LogLevel:          asynq.WarnLevel,
	})
	var ids []string
	for _, entry := range r.Entries {
		id, err := p.scheduler.Register(entry.Spec, entry.Task.task(), entry.Task.options()...)
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, p.scheduler.Start()
}

func (p *peer) answer(r request) (value any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	switch r.Op {
	case "enqueue":
		return p.client.Enqueue(r.Task.task(), r.Task.options()...)
	case "inspect":
		return inspect(p.inspector, r.Inspect)
	case "serve":
		p.server, err = serve(p.redis, r.Server)
		return nil, err
	case "runs":
		return p.server.runsSoFar(), nil
	case "release":
		close(p.server.released)
	case "schedule":
		return p.schedule(r)
	case "shutdown":
		if p.scheduler != nil {
			p.scheduler.Shutdown()
		}
		if p.server != nil {
			p.server.Shutdown()
		}
	default:
		err = fmt.Errorf("unknown op %q", r.Op)
	}
	return nil, err
}

func kindOf(err error) string {
	for kind, known := range map[string]error{
		"duplicate":       asynq.ErrDuplicateTask,
		"id_conflict":     asynq.ErrTaskIDConflict,
		"queue_not_found": asynq.ErrQueueNotFound,
		"queue_not_empty": asynq.ErrQueueNotEmpty,
		"task_not_found":  asynq.ErrTaskNotFound,
	} {
		if errors.Is(err, known) {
			return kind
		}
	}
	return "other"
}

func main() {
	redis, err := asynq.ParseRedisURI(os.Args[1])
	if err != nil {
		panic(err)
	}
	p := peer{redis: redis, client: asynq.NewClient(redis), inspector: asynq.NewInspector(redis)}
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	in.DisallowUnknownFields()
	for in.More() {
		var r request
		var value any
		if err = in.Decode(&r); err == nil {
			value, err = p.answer(r)
		}
		if err == nil {
			err = out.Encode(map[string]any{"value": value})
		}
		if err != nil {
			_ = out.Encode(map[string]any{"error": err.Error(), "kind": kindOf(err)})
		}
	}
}
