package main

import (
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/hibiken/asynq"
)

type inspectSpec struct {
	Method   string
	Args     []json.RawMessage
	Page     int
	PageSize int `json:"page_size"`
}

// inspect calls any method of the Inspector by its name.
func inspect(inspector *asynq.Inspector, spec inspectSpec) (any, error) {
	method := reflect.ValueOf(inspector).MethodByName(spec.Method)
	if !method.IsValid() {
		return nil, fmt.Errorf("the Inspector has no method %q", spec.Method)
	}
	var args []reflect.Value
	for i, raw := range spec.Args {
		arg := reflect.New(method.Type().In(i))
		if err := json.Unmarshal(raw, arg.Interface()); err != nil {
			return nil, err
		}
		args = append(args, arg.Elem())
	}
	if method.Type().IsVariadic() {
		args = append(args, reflect.ValueOf(asynq.Page(spec.Page)), reflect.ValueOf(asynq.PageSize(spec.PageSize)))
	}
	results := method.Call(args)
	if err := results[len(results)-1]; !err.IsNil() {
		return nil, err.Interface().(error)
	}
	if entries, ok := results[0].Interface().([]*asynq.SchedulerEntry); ok {
		return showEntries(entries), nil
	}
	return results[0].Interface(), nil
}

// Tasks and options have no exported fields, so JSON would show nothing of them.
func showEntries(entries []*asynq.SchedulerEntry) []map[string]any {
	shown := []map[string]any{}
	for _, entry := range entries {
		options := []string{}
		for _, option := range entry.Opts {
			options = append(options, option.String())
		}
		shown = append(shown, map[string]any{
			"ID": entry.ID, "Spec": entry.Spec, "Type": entry.Task.Type(), "Payload": entry.Task.Payload(),
			"Opts": options, "Next": entry.Next, "Prev": entry.Prev,
		})
	}
	return shown
}
