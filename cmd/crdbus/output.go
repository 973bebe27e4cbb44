package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/inspect"
)

// outputFlag is -o. Its first format is the default.
type outputFlag struct {
	format  string
	formats []string
}

func addOutputFlag(cmd *cobra.Command, formats ...string) *outputFlag {
	f := &outputFlag{formats[0], formats}
	cmd.Flags().VarP(f, "output", "o", strings.Join(formats, ", "))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp)))
	return f
}

func (f *outputFlag) String() string { return f.format }
func (f *outputFlag) Type() string   { return "format" }

func (f *outputFlag) Set(format string) error {
	if !slices.Contains(f.formats, format) {
		return fmt.Errorf("use one of %s", strings.Join(f.formats, ", "))
	}
	f.format = format
	return nil
}

// render gives value in the chosen format. draw makes the text for people.
func render[V any](f *outputFlag, out io.Writer, value V, draw func(inspect.Style, V) string) ([]byte, error) {
	switch f.format {
	case "json":
		data, err := json.MarshalIndent(value, "", "  ")
		return append(data, '\n'), err
	case "yaml":
		return yaml.Marshal(value)
	}
	return []byte(draw(inspect.Style{Colour: isTerminal(out) && os.Getenv("NO_COLOR") == "", Now: time.Now()}, value)), nil
}

func show[V any](f *outputFlag, out io.Writer, value V, draw func(inspect.Style, V) string) error {
	text, err := render(f, out, value, draw)
	if err == nil {
		_, err = out.Write(text)
	}
	return err
}

func isTerminal(out io.Writer) bool {
	file, ok := out.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}
