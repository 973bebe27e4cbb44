package testbed

import (
	"strings"
)

// CLI runs a command to its end, as a user with only a kubeconfig would.
type CLI struct {
	Executable string
	Env        []string
	Stdin      string
}

// CrdbusCLI returns the crdbus command.
func CrdbusCLI(t T, access Access) CLI {
	t.Helper()
	return CLI{Executable: Crdbus(t), Env: []string{"KUBECONFIG=" + access.Kubeconfig}}
}

// HelmCLI returns the Helm client.
func HelmCLI(t T, access Access) CLI {
	t.Helper()
	return CLI{Executable: Helm(t), Env: append(HelmEnv(t), "KUBECONFIG="+access.Kubeconfig)}
}

// With returns the same command with text on its standard input.
func (c CLI) With(stdin string) CLI {
	c.Stdin = stdin
	return c
}

// Succeeds returns the command's standard output, and fails t unless it exits with 0.
func (c CLI) Succeeds(t T, args ...string) string {
	t.Helper()
	stdout, stderr, err := c.Run(args...)
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", args, err, stdout, stderr)
	}
	return stdout
}

// Fails returns the command's standard error, and fails t if it exits with 0.
func (c CLI) Fails(t T, args ...string) string {
	t.Helper()
	stdout, stderr, err := c.Run(args...)
	if err == nil || strings.Contains(stderr, "DATA RACE") {
		t.Fatalf("%s: want a clean failure, got %v\n%s%s", args, err, stdout, stderr)
	}
	return stderr
}

// Run is safe to call from any goroutine.
func (c CLI) Run(args ...string) (stdout, stderr string, err error) {
	var out, errOut strings.Builder
	// The race detector otherwise sleeps for a second at exit.
	cmd := Command(c.Executable, append([]string{"GORACE=atexit_sleep_ms=0"}, c.Env...), args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(c.Stdin), &out, &errOut
	err = cmd.Run()
	return out.String(), errOut.String(), err
}

// Mentions fails t unless text contains every part.
func Mentions(t T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("want %q in:\n%s", part, text)
		}
	}
}
