package sdk

import (
	"encoding/base64"
	"strings"

	"github.com/nats-io/nats.go"
)

// tap notes every message on the test's bus.
func (r *rig) tap(traffic *journal) {
	r.t.Helper()
	conn := r.NATS.Connect(r.t)
	_, err := conn.Subscribe(">", func(msg *nats.Msg) { traffic.note("%s", msg.Data) })
	r.must(err)
	r.must(conn.Flush())
}

// mustNotCarry fails if the bus carried a Secret's value, or not even its name.
func (r *rig) mustNotCarry(traffic *journal, name, value string) {
	r.t.Helper()
	all := strings.Join(traffic.all(), "\n")
	if !strings.Contains(all, name) {
		r.t.Errorf("the tap never saw %q", name)
	}
	if strings.Contains(all, value) || strings.Contains(all, base64.StdEncoding.EncodeToString([]byte(value))) {
		r.t.Errorf("the bus carried the data of %q", name)
	}
}
