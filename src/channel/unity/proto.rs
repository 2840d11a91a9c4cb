//! The protobuf messages of communication version 1.5.0, less the fields that we never use.
//!
//! A map is declared as the list of entries that it is on the wire, which keeps its order.

use bytes::Bytes;
use prost::Message;

use crate::{Kind, Result};

pub const STATUS_OK: i32 = 200;
/// A whole `UnityMessageProto` with status 400 and no body.
pub const GOODBYE: [u8; 5] = [0x0a, 0x03, 0x08, 0x90, 0x03];

pub const COMMAND_STEP: i32 = 0;
pub const COMMAND_RESET: i32 = 1;
pub const COMPRESSION_NONE: i32 = 0;
pub const COMPRESSION_PNG: i32 = 1;
pub const SPACE_CONTINUOUS: i32 = 1;

pub fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|cause| {
        Kind::Protocol.error(format!("a message is no UnityMessageProto: {cause}"))
    })
}

/// Reads the status of a `UnityMessageProto`, and skips the rest.
pub fn status_of(message: Bytes) -> Result<i32> {
    #[derive(Message)]
    struct HeaderOnly {
        #[prost(message, optional, tag = "1")]
        header: Option<Header>,
    }
    Ok(decode::<HeaderOnly>(message)?.header.unwrap_or_default().status)
}

#[derive(Message)]
pub struct UnityMessage {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(message, optional, tag = "2")]
    pub output: Option<Output>,
    #[prost(message, optional, tag = "3")]
    pub input: Option<Input>,
}

#[derive(Message)]
pub struct Header {
    #[prost(int32, tag = "1")]
    pub status: i32,
}

#[derive(Message)]
pub struct Output {
    #[prost(message, optional, tag = "1")]
    pub step: Option<StepOutput>,
    #[prost(message, optional, tag = "2")]
    pub initialization: Option<InitializationOutput>,
}

#[derive(Message)]
pub struct Input {
    #[prost(message, optional, tag = "1")]
    pub step: Option<StepInput>,
    #[prost(message, optional, tag = "2")]
    pub initialization: Option<InitializationInput>,
}

impl Input {
    pub fn into_message(self) -> Vec<u8> {
        let header = Some(Header { status: STATUS_OK });
        UnityMessage { header, output: None, input: Some(self) }.encode_to_vec()
    }
}

#[derive(Message)]
pub struct InitializationOutput {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub communication_version: String,
    #[prost(message, repeated, tag = "5")]
    pub brains: Vec<Brain>,
    #[prost(string, tag = "7")]
    pub package_version: String,
}

#[derive(Clone, Message)]
pub struct InitializationInput {
    #[prost(int32, tag = "1")]
    pub seed: i32,
    #[prost(string, tag = "2")]
    pub communication_version: String,
    #[prost(string, tag = "3")]
    pub package_version: String,
    #[prost(message, optional, tag = "4")]
    pub capabilities: Option<Capabilities>,
    #[prost(int32, tag = "5")]
    pub num_areas: i32,
}

#[derive(Clone, Message)]
pub struct Capabilities {
    #[prost(bool, tag = "1")]
    pub base: bool,
    #[prost(bool, tag = "2")]
    pub concatenated_pngs: bool,
    #[prost(bool, tag = "3")]
    pub channel_mapping: bool,
    #[prost(bool, tag = "4")]
    pub hybrid_actions: bool,
    #[prost(bool, tag = "5")]
    pub training_analytics: bool,
    #[prost(bool, tag = "6")]
    pub variable_length_observations: bool,
    #[prost(bool, tag = "7")]
    pub multi_agent_groups: bool,
}

impl Capabilities {
    pub const ALL: Self = Self {
        base: true,
        concatenated_pngs: true,
        channel_mapping: true,
        hybrid_actions: true,
        training_analytics: true,
        variable_length_observations: true,
        multi_agent_groups: true,
    };
}

#[derive(Message)]
pub struct StepOutput {
    #[prost(message, repeated, tag = "2")]
    pub behaviors: Vec<AgentsEntry>,
    #[prost(bytes = "bytes", tag = "3")]
    pub side_channel: Bytes,
}

#[derive(Message)]
pub struct AgentsEntry {
    #[prost(string, tag = "1")]
    pub behavior: String,
    #[prost(message, optional, tag = "2")]
    pub list: Option<AgentList>,
}

#[derive(Message)]
pub struct AgentList {
    #[prost(message, repeated, tag = "1")]
    pub agents: Vec<Agent>,
}

#[derive(Message)]
pub struct Agent {
    #[prost(float, tag = "7")]
    pub reward: f32,
    #[prost(bool, tag = "8")]
    pub done: bool,
    #[prost(bool, tag = "9")]
    pub max_step_reached: bool,
    #[prost(int32, tag = "10")]
    pub id: i32,
    #[prost(bool, repeated, tag = "11")]
    pub action_mask: Vec<bool>,
    #[prost(message, repeated, tag = "13")]
    pub observations: Vec<Observation>,
    #[prost(int32, tag = "14")]
    pub group_id: i32,
    #[prost(float, tag = "15")]
    pub group_reward: f32,
}

#[derive(Message)]
pub struct Observation {
    #[prost(int32, repeated, tag = "1")]
    pub shape: Vec<i32>,
    #[prost(int32, tag = "2")]
    pub compression: i32,
    #[prost(bytes = "bytes", tag = "3")]
    pub compressed: Bytes,
    #[prost(message, optional, tag = "4")]
    pub floats: Option<Floats>,
    #[prost(int32, repeated, tag = "5")]
    pub channel_mapping: Vec<i32>,
    #[prost(int32, repeated, tag = "6")]
    pub dimension_properties: Vec<i32>,
    #[prost(int32, tag = "7")]
    pub kind: i32,
    #[prost(string, tag = "8")]
    pub name: String,
}

#[derive(Message)]
pub struct Floats {
    #[prost(float, repeated, tag = "1")]
    pub values: Vec<f32>,
}

#[derive(Message)]
pub struct StepInput {
    #[prost(message, repeated, tag = "1")]
    pub behaviors: Vec<ActionsEntry>,
    #[prost(int32, tag = "4")]
    pub command: i32,
    #[prost(bytes = "vec", tag = "5")]
    pub side_channel: Vec<u8>,
}

#[derive(Message)]
pub struct ActionsEntry {
    #[prost(string, tag = "1")]
    pub behavior: String,
    #[prost(message, optional, tag = "2")]
    pub list: Option<ActionList>,
}

#[derive(Message)]
pub struct ActionList {
    #[prost(message, repeated, tag = "1")]
    pub actions: Vec<Action>,
}

#[derive(Message)]
pub struct Action {
    /// Both kinds as floats, which is all that builds before version 1.3 read.
    #[prost(float, repeated, tag = "1")]
    pub legacy: Vec<f32>,
    #[prost(float, repeated, tag = "6")]
    pub continuous: Vec<f32>,
    #[prost(int32, repeated, tag = "7")]
    pub discrete: Vec<i32>,
}

#[derive(Message)]
pub struct Brain {
    #[prost(int32, repeated, tag = "3")]
    pub legacy_sizes: Vec<i32>,
    #[prost(int32, tag = "6")]
    pub legacy_space: i32,
    #[prost(string, tag = "7")]
    pub name: String,
    #[prost(message, optional, tag = "9")]
    pub actions: Option<ActionSpec>,
}

#[derive(Message)]
pub struct ActionSpec {
    #[prost(int32, tag = "1")]
    pub continuous: i32,
    #[prost(int32, tag = "2")]
    pub discrete: i32,
    #[prost(int32, repeated, tag = "3")]
    pub branch_sizes: Vec<i32>,
}
